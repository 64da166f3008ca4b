"""Write the calls of a run as the text of a test. Everything that comes from the input is written as a literal."""

import itertools
import json
import re
import string
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_trace.replayer.protocol import Run
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.scenario import edits
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.text import printable

_WIDTH, _MOST_LINES, _SPARE_STEPS = 88, 80, 20
_KEYS = ("resumable", "priority", "sampling", "says", "drafts", "salt", "kv_load", "kv_save")
"""The keys of a `submit` that the template has a way to say."""


@dataclass(frozen=True)
class Story:
    scenario: s.Scenario
    run: Run
    events: list[tuple[int, ev.Event]]
    """Each with the number of steps made before it."""
    facts: set[str]
    most_in_flight: int


def text_of_a_test(story: Story, name: str) -> str:
    """Raises `CannotJudge` with the reason if the run has something that the template lacks."""
    scenario = story.scenario
    drafter = scenario.setting("speculative_config") or {}
    sections = {
        "connector": scenario.needs_connector,
        "aborts": any(isinstance(it, s.Cancel) for it in scenario.actions()),
        "drafts": drafter,
        "proposals": drafter and not scenario.setting("async_scheduling"),
        "draft_model": drafter and not str(drafter.get("method")).startswith(("ngram", "suffix", "mtp")),
        "v2": scenario.model.runner == "V2",
    }
    has = story.facts | {name for name, is_used in sections.items() if is_used}
    outputs = [*["DraftTokenIds"] * ("proposals" in has), *["KVConnectorOutput"] * ("connector" in has)]
    title = textwrap.wrap(printable(scenario.title), _WIDTH - 2)
    return string.Template(_sections(Path(__file__).with_name("template.txt").read_text(), has)).substitute(
        title="".join(f"# {line}\n" for line in ["", *title] if title).replace("# \n", "#\n"),
        name=name,
        body=textwrap.indent("\n".join(_body(story)), "    "),
        outputs=", ".join([*outputs, "ModelRunnerOutput"]),
        request_classes="Request, RequestStatus" if "aborts" in has else "Request",
        vocab_size=scenario.model.vocab_size,
        max_model_len=scenario.setting("max_model_len"),
        uses_v2=int("v2" in has),
        layers=textwrap.indent("\n".join(_layers(scenario, has)), " " * 12),
        layers_call="get_kv_cache_layer_configs" if "asks_for_layer_configs" in has else "get_kv_cache_spec",
        output_options=", loaded=(), saved=()" * ("connector" in has) + ", accepted=None" * ("drafts" in has),
        most_in_flight=story.most_in_flight,
        most_steps=_SPARE_STEPS + sum(edits.lengths(scenario)),
    )


def refuse_what_it_lacks(scenario: s.Scenario) -> None:
    sends, actions = scenario.sends(), scenario.actions()
    keys = [key for it in sends for key, usual in s.OPTIONS.items() if key not in _KEYS and getattr(it, key) != usual]
    lacking = [
        *(f"the key `{key}`" for key in keys),
        *(f"the call {it.method}" for it in actions if isinstance(it, s.Utility) and it.method != "reset_prefix_cache"),
        *("structured output" for it in sends if "structured_outputs" in (it.sampling or {})),
        *("a failed KV load" for it in actions if isinstance(it, s.KvDone) and it.failed),
        *[scenario.connector] * bool(scenario.connector),
        *["Mamba state"] * scenario.model.mamba,
        *["a second block size"] * bool(scenario.model.window_block_size),
    ]
    if lacking:
        raise CannotJudge(f"it uses {lacking[0]}, which a test that only calls the scheduler has no stand-in for.")


def _sections(template: str, has: set[str]) -> str:
    """`#if NAME`, `#else` and `#end` stand on lines of their own, and are not nested."""
    pattern = re.compile(r"^#if (\w+)\n(.*?)(?:^#else\n(.*?))?^#end\n", re.MULTILINE | re.DOTALL)
    return pattern.sub(lambda match: match[2] if match[1] in has else match[3] or "", template)


def _layers(scenario: s.Scenario, has: set[str]) -> Iterator[str]:
    window = scenario.model.sliding_window
    kinds = [("FullAttention", []), *[("SlidingWindow", [f"sliding_window={window}"])] * bool(window)]
    for number, (kind, more) in enumerate(kinds):
        if "layer_configs" in has:
            function, page = f"managers.{kind}Manager.layer_config", "kv.AttentionSpec(**page)"
        else:
            function, page = f"kv.{kind}Spec", "**page"
        yield from _call(f'"layers.{number}": {function}', [page, *more], ",", 12)


def _body(story: Story) -> list[str]:
    scenario, answers = story.scenario, _answers(story.scenario)
    settings = {**s.ENGINE_DEFAULTS, **scenario.engine}
    arguments = [f"{key}={_literal(it)}" for key, it in settings.items() if key != "kv_transfer_config"]
    if scenario.needs_connector:
        own = {"kv_role": "kv_both", "kv_connector": "ScriptedConnector", **settings.get("kv_transfer_config", {})}
        keys = [*(f"{key}={_literal(it)}" for key, it in own.items()), "kv_connector_module_path=__name__"]
        arguments += ["\n".join(_call("kv_transfer_config=KVTransferConfig", keys, "", 8))]
        arguments += ["disable_hybrid_kv_cache_manager=False"] * bool(scenario.model.sliding_window)
    steps = _in_loops(list(_steps(story, answers)))
    if len(steps) > _MOST_LINES:
        raise CannotJudge(f"it would take {len(steps):,} lines. Cut it down with `trace shrink` first.")
    lines = [*_call("engine = create_scheduler", arguments), "", *steps, "engine.run_to_completion()", ""]
    return [*lines, *_assertions(scenario, answers)]


def _answers(scenario: s.Scenario) -> dict[int, Sequence[int]]:
    """For each submit, by its place among the sends: tokens that no other request gets, and more than it can take."""
    answers: dict[int, Sequence[int]] = {}
    first = max(token for send in scenario.sends() for token in send.prompt) // 100 * 100 + 100
    submits = [number for number, it in enumerate(scenario.sends()) if it.do == "submit"]
    for number, length in zip(submits, edits.lengths(scenario), strict=True):
        send = scenario.sends()[number]
        count = length - len(send.prompt) + _SPARE_STEPS
        answers[number] = [*send.says, *range(first + len(send.says), first + max(count, len(send.says)))]
        first += -(-count // 100) * 100
    return answers


def _steps(story: Story, answers: dict[int, Sequence[int]]) -> Iterator[str]:
    """Up to the last input or the first failure. A stall needs no particular steps."""
    inputs = [n for n, (_, it) in enumerate(story.events) if _is_an_input(it)]
    bad = story.run.first_bad
    until = bad.step if bad and bad.kind != "stall" else 0
    last = max([*inputs, *(n for n, (step, _) in enumerate(story.events) if step <= until)])
    aborted: list[str] = []
    for _, event in story.events[: last + 1]:
        match event:
            case ev.Submit():
                number = int(event.fields["arrival_time"]) - 1
                yield _add_request(story.scenario.sends()[number], answers.get(number, ()))
                aborted = [it for it in aborted if it != event.request_id]
            case ev.Abort():  # one that comes during a step is in both of the engine's queues
                yield from (f"engine.abort({_literal(it)})" for it in event.req_ids if it not in aborted)
                aborted += event.req_ids
            case ev.Call() if event.name not in calls.CHORES:
                yield f"engine.scheduler.reset_prefix_cache({', '.join(map(_literal, event.fields['args']))})"
            case ev.Schedule():
                yield "engine.schedule()"
            case ev.ModelOutput():
                accepted = {it: len(tokens) - 1 for it, tokens in event.sampled().items() if len(tokens) > 1}
                options = {"loaded": event.finished_recving, "saved": event.finished_sending, "accepted": accepted}
                arguments = [f"{key}={_literal(it)}" for key, it in options.items() if it]
                yield "\n".join(_call("engine.update_from_output", arguments))


def _is_an_input(event: ev.Event) -> bool:
    if isinstance(event, ev.ModelOutput):
        return bool(event.finished_recving or event.finished_sending)
    return not isinstance(event, ev.Schedule) and not (isinstance(event, ev.Call) and event.name in calls.CHORES)


def _add_request(send: s.Send, answer: Sequence[int]) -> str:
    options = {
        "sampling": send.sampling,
        "kv_load": len(send.prompt) > 1 and min(send.kv_load or 0, len(send.prompt)),
        "kv_save": send.kv_save,
        "resumable": send.resumable or send.do == "update",
        "priority": send.priority,
        "cache_salt": send.salt,
    }
    arguments = [_literal(send.id), _tokens(send.prompt), f"max_tokens={send.max_tokens}"]
    arguments += [f"answer={_tokens(answer)}"] * bool(answer)
    arguments += [f"{key}={_literal(it)}" for key, it in options.items() if it]
    note = {"update": "# A streaming update.\n", "close": "# The session's input ends.\n"}.get(send.do, "")
    return note + "\n".join(_call("engine.add_request", arguments))


def _in_loops(steps: list[str]) -> list[str]:
    """Two calls that alternate three times or more become a loop."""
    lines, place = [], 0
    while place < len(steps):
        pair = steps[place : place + 2]
        repeats = next(n for n in itertools.count(1) if steps[place + 2 * n : place + 2 * n + 2] != pair)
        if repeats > 2:
            lines += [f"for _ in range({repeats}):", *(textwrap.indent(it, "    ") for it in pair)]
        else:
            lines.append(steps[place])
        place += 2 * repeats if repeats > 2 else 1
    return lines


def _assertions(scenario: s.Scenario, answers: dict[int, Sequence[int]]) -> Iterator[str]:
    """What the requests asked for decides this, and not what the run did."""
    sends, actions = scenario.sends(), scenario.actions()
    latest = {sends[number].id: (sends[number], answer) for number, answer in answers.items()}
    open_sessions = False
    for request_id, (send, answer) in latest.items():
        later = actions[[it is send for it in actions].index(True) :]
        own = [it for it in later if isinstance(it, s.Send | s.Cancel) and it.id == request_id]
        turns = [it for it in own if isinstance(it, s.Send) and it.do != "close"]
        name = _literal(request_id)
        if any(isinstance(it, s.Cancel) for it in own):
            continue
        if send.resumable:
            open_sessions |= len(turns) == len(own)
            total = sum(it.max_tokens for it in turns)
            if not send.says and sum(len(it.prompt) for it in turns) + total <= scenario.setting("max_model_len"):
                yield f"assert len(engine.outputs[{name}]) == {total}"
            continue
        sampling = send.sampling or {}
        stops = {*sampling.get("stop_token_ids", ()), *[s.EOS_TOKEN_ID] * (not sampling.get("ignore_eos"))}
        most = min(send.max_tokens, scenario.setting("max_model_len") - len(send.prompt))
        count = next((n for n, token in enumerate(answer[:most], 1) if token in stops), most)
        expected = _literal(list(answer[:count])) if count < 8 else f"list({_tokens(answer[:count])})"
        yield f"assert engine.outputs[{name}] == {expected}"
        yield f"assert {name} in engine.finished"
    if not open_sessions:
        yield "assert not engine.scheduler.requests"
        yield "assert engine.num_free_blocks() == engine.free_blocks"


def _call(function: str, arguments: Sequence[str], end: str = "", indent: int = 4) -> list[str]:
    if len(line := f"{function}({', '.join(arguments)}){end}") <= _WIDTH - indent and "\n" not in line:
        return [line]
    return [f"{function}(", *(textwrap.indent(f"{it},", "    ") for it in arguments), f"){end}"]


def _tokens(tokens: Sequence[int]) -> str:
    runs = [[it for _, it in run] for _, run in itertools.groupby(enumerate(tokens), lambda it: it[1] - it[0])]
    parts = [f"*range({run[0]}, {run[-1] + 1})" if len(run) > 3 else ", ".join(map(str, run)) for run in runs]
    return parts[0][1:] if len(parts) == 1 and parts[0][0] == "*" else f"[{', '.join(parts)}]"


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(it)}" for key, it in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return json.dumps(value) if isinstance(value, str) and value.isascii() else ascii(value)
