"""Read a scenario file. Every mistake is reported with its place and, for a typo, the nearest valid word."""

import difflib
import re
import tomllib
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from vllm_trace.traces import limits
from vllm_trace.traces.calls import SCHEDULING_CALLS
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.scenario import connector_problems, connectors, frontend_problems, rank_problems
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.sizes import check_sizes, too_many
from vllm_trace.traces.scenario.text_tokens import tokens_of
from vllm_trace.traces.scenario.workload import Arrival, read_workload
from vllm_trace.traces.text import read_text

_Reader = Callable[[Any, str], Any]


def unknown_word(place: str, what: str, word: object, valid: Collection[str]) -> InputError:
    nearest = difflib.get_close_matches(str(word).lower(), valid, n=1, cutoff=0.0 if len(valid) > 16 else 0.5)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of: {', '.join(valid)}."
    return InputError(f"{place}: unknown {what} {word!r}. {advice}")


def _typed(kind: type, name: str) -> _Reader:
    def read(value: Any, place: str) -> Any:
        if type(value) is not kind:
            raise InputError(f"{place} must be {name}, not {value!r}.")
        return value

    return read


_text = _typed(str, "a string in quotes")
_flag = _typed(bool, "true or false")
_table = _typed(dict, "a table")
_list = _typed(list, "a list")
_integer = _typed(int, "a whole number")


def _at_least(lowest: int, highest: int | None = None) -> _Reader:
    def read(value: Any, place: str) -> int:
        if _integer(value, place) < lowest:
            raise InputError(f"{place} must be at least {lowest}, not {value}.")
        if highest is not None and value > highest:
            raise InputError(f"{place} is {value:,}, past the limit of {highest:,}. Lower it.")
        return int(value)

    return read


def _ids(value: Any, place: str) -> tuple[str, ...]:
    return tuple(_text(item, place) for item in _list(value, place))


def _tokens(value: Any, place: str) -> tuple[int, ...]:
    """Ids and ranges in a string, as in "100-107 7"; a list of ids; or a table with `text`."""
    if isinstance(value, dict):
        value = list(tokens_of(_read_table(value, {"text": _text}, place)["text"]))
    words = map(str, value) if isinstance(value, list) else str(value).replace(",", " ").split()
    tokens: list[int] = []
    for word in words:
        match = re.fullmatch(r"(\d{1,100})(?:-(\d{1,100}))?", word)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise InputError(f'{place}: {word!r} is not a token id or a rising range, as in "100-107 7".')
        if (length := len(tokens) + span.stop - span.start) > limits.PROMPT_TOKENS:
            raise InputError(
                f"{place}: with {word!r} it has {length:,} tokens, past the limit of {limits.PROMPT_TOKENS:,}. "
                "Shorten it."
            )
        tokens += span
    if not tokens:
        raise InputError(f"{place} holds no token.")
    return tuple(tokens)


def _one_of(what: str, valid: Collection[str]) -> _Reader:
    def read(value: Any, place: str) -> str:
        if _text(value, place) not in valid:
            raise unknown_word(place, what, value, valid)
        return str(value)

    return read


def _runner(value: Any, place: str) -> str:
    if _text(value, place).upper() not in ("V1", "V2"):
        raise unknown_word(place, "model runner", value, ("V1", "V2"))
    return str(value).upper()


def _each(record: Any) -> _Reader:
    """For a list of tables."""
    return lambda value, place: tuple(
        record(**_read_table(_table(it, place), _keys(record), place)) for it in _list(value, place)
    )


_BY_TYPE: dict[object, _Reader] = {
    str: _text,
    bool: _flag,
    int: _integer,
    dict[str, Any]: _table,
    tuple[Any, ...]: lambda value, place: tuple(_list(value, place)),
    s.Name: _text,
    s.Tokens: _tokens,
    s.Ids: _ids,
    s.On: _one_of("engine", s.ENGINES),
    s.MambaType: _one_of("kind of recurrent layer", s.MAMBA_TYPES),
    s.Seconds: _at_least(0, connectors.MOST_SECONDS),
    s.Positive: _at_least(1),
    s.Recorded: _at_least(1, limits.WHOLE_NUMBER),
    **dict.fromkeys([s.Count, s.Turns, s.PrefixLength, s.Rank], _at_least(0)),
    **{tuple[it, ...]: _each(it) for it in (s.Image, s.Draft)},  # type: ignore[valid-type]
}


def _keys(record: Any, **special: _Reader) -> dict[str, _Reader]:
    """The reader of each field of a record, chosen by its type. An optional one is read as what it may be."""
    kinds = {name: it for name, it in record.__annotations__.items() if name not in ("place", "do")}
    return {name: special.get(name) or _BY_TYPE.get(it) or _BY_TYPE[get_args(it)[0]] for name, it in kinds.items()}


_SUBMIT = _keys(s.Send)
_QUEUE = _one_of("queue", list(dict.fromkeys(s.QUEUES + s.QUEUES_OF_RANKS)))
_SPECIAL: dict[str, dict[str, _Reader]] = {
    "step": {"during": _list},
    "call": {"method": _one_of("scheduling call", SCHEDULING_CALLS)},
    "land": {"copies": _one_of("kind of copies", s.DIRECTIONS)},
    "fail": {"copies": _one_of("kind of copies", (*s.DIRECTIONS, s.LOOKUPS))},
    "network": {"notifications": _one_of("way to deliver them", s.DELIVERIES)},
    "kill": {"engine": _BY_TYPE[s.On]},
    "hold": {"queues": lambda value, place: tuple(_QUEUE(it, place) for it in _list(value, place))},
}
_KEYS: dict[str, Mapping[str, _Reader]] = {
    "submit": _SUBMIT,
    "update": {name: _SUBMIT[name] for name in ("id", "prompt", "max_tokens", "sampling")},
    "close": {"id": _text},
    **{verb: _keys(record, **_SPECIAL.get(verb, {})) for verb, record in s.VERBS.items()},
    "load": {"file": _text, "requests": _at_least(1)},
}
_REQUIRED: tuple[str, ...] = ("id", "prompt", "method", "file", "finished", "script", "name", "at", "length")
_REQUIRED += ("seconds", "notifications", "text")
_ARRIVING: tuple[str, ...] = (
    "submit",
    "update",
    "close",
    "abort",
    "call",
    "kv_done",
    "land",
    "fail",
    "wait",
    "network",
    "kill",
)
_ARRIVING += ("hold", "collective")
_TOP = {"title": _text, "vllm": _text, "script": _list, "engine": _table, "model": _table, s.PREFILLER: _table}
_TOP |= {"frontend": _flag, "offline": _flag}
_MODEL = _keys(s.Model, vocab_size=_at_least(512), runner=_runner)


def _read_table(table: Mapping[str, Any], keys: Mapping[str, _Reader], place: str) -> dict[str, Any]:
    for key in table:
        if key not in keys:
            raise unknown_word(place, "key", key, [*keys] or ["do"])
    for key in _REQUIRED:
        if key in keys and key not in table:
            raise InputError(f"{place}: the key {key!r} is missing.")
    return {key: keys[key](value, f"{place}: {key}") for key, value in table.items()}


class _Script:
    """Reads the lines in order, so that it knows which ids exist by then."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._submitted: dict[str, bool] = {}
        self._loads = self._tokens = self._loaded_requests = self._loaded_hashes = 0
        # TOML parsers don't keep positions, so find each action by its `do` key.
        self._line_numbers = deque(
            number
            for number, line in enumerate(text.split("\n"), 1)
            for _ in re.findall(r"""(?:^|[{,])\s*["']?do["']?\s*=""", line.partition("#")[0])
        )

    def read(self, entry: Any, where: str, allowed: Collection[str] = _KEYS) -> s.Line:
        has_do = isinstance(entry, dict) and "do" in entry
        line = f", line {self._line_numbers.popleft()}" if has_do and self._line_numbers else ""
        place = f"{self._path}{line}, {where}"
        table = dict(_table(entry, place))
        if not has_do:
            for key in difflib.get_close_matches("do", [key.lower() for key in table], n=1, cutoff=0.5):
                raise unknown_word(place, "key", key, ["do"])
            raise InputError(f"{place}: the key 'do' is missing.")
        do = _text(table.pop("do"), f"{place}: do")
        if do not in allowed:
            if do in _KEYS:
                raise InputError(f"{place}: {do!r} can't happen during a step. Move it to the script.")
            raise unknown_word(place, "action", do, allowed)
        return self._build(do, _read_table(table, _KEYS[do], place), place, where)

    def _build(self, do: str, values: dict[str, Any], place: str, where: str) -> s.Line:
        if do == "submit":
            self._submitted[values["id"]] = values.get("resumable", False)
        self._tokens += len(values.get("prompt", ())) + len(values.get("says", ())) + values.get("reasoning", 0)
        if self._tokens > limits.SCENARIO_TOKENS:
            raise too_many(place, "the script has", self._tokens, "tokens", limits.SCENARIO_TOKENS)
        named = [values["id"]] if "id" in values else []
        for request_id in named + [it for key in ("finished", *_KEYS["kv_done"]) for it in values.get(key, ())]:
            if request_id not in self._submitted:
                if not self._submitted:
                    raise InputError(f"{place}: {request_id!r} has not been submitted yet.")
                raise unknown_word(place, "id", request_id, self._submitted)
        if do in ("update", "close") and not self._submitted[values["id"]]:
            raise InputError(f"{place}: {values['id']!r} takes no {do}. Submit it with resumable=true.")
        if do in ("submit", "update", "close"):
            return s.Send(place, do, **values)
        if do == "kill" and not values:
            raise InputError(f"{place}: the key 'engine' is missing.")
        if do == "step":
            entries = enumerate(values.pop("during", ()), 1)
            during: Any = tuple(self.read(it, f"{where}, during entry {n}", _ARRIVING) for n, it in entries)
            return s.Step(during=during, **values)
        if do == "load":
            self._loads += 1
            prefix = "load-" if self._loads == 1 else f"load{self._loads}-"
            arrivals = read_workload(self._path.parent / values["file"], values.get("requests"))
            self._count_workload(arrivals, place)
            self._submitted.update({f"{prefix}{number}": False for number in range(len(arrivals))})
            return s.Load(prefix, arrivals)
        record: s.Line = s.VERBS[do](**values)
        return record

    def _count_workload(self, arrivals: Sequence[Arrival], place: str) -> None:
        """Line by line, since a short script can load one large file many times."""
        self._loaded_requests += len(arrivals)
        if self._loaded_requests > limits.SCENARIO_REQUESTS:
            raise too_many(place, "the script loads", self._loaded_requests, "requests", limits.SCENARIO_REQUESTS)
        self._loaded_hashes += sum(len(it.hash_ids) for it in arrivals)
        if self._loaded_hashes > limits.WORKLOAD_HASHES:
            raise too_many(place, "the script loads", self._loaded_hashes, "hash ids", limits.WORKLOAD_HASHES)


def read_scenario(path: Path) -> s.Scenario:
    return parse_scenario(read_text(path, "scenario"), path)


def parse_scenario(text: str, path: Path) -> s.Scenario:
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except ValueError as error:
        raise InputError(
            f"{path} has a number of thousands of digits. The limit is {limits.WHOLE_NUMBER:,}."
        ) from error
    if limits.is_too_deep(document):
        raise InputError(f"{path} is nested more than {limits.NESTING} deep, which no scenario needs.")
    if excess := limits.excessive_setting(document):
        raise InputError(f"{path}: {excess}. Lower it.")
    for table in ("engine", "model", s.PREFILLER):
        for key in ("script", "frontend", "offline"):
            if isinstance(document.get(table), dict) and key in document[table]:
                raise InputError(f"{path}: `{key}` stands inside [{table}]. Move it above the first [table].")
    top = _read_table(document, _TOP, str(path))
    reader = _Script(path, text)
    scenario = s.Scenario(
        name=str(path),
        script=tuple(reader.read(it, f"script entry {n}") for n, it in enumerate(top["script"], 1)),
        title=top.get("title", ""),
        vllm=top.get("vllm"),
        engine=top.get("engine", {}),
        model=s.Model(**_read_table(top.get("model", {}), _MODEL, f"{path}, [model]")),
        prefiller=top.get(s.PREFILLER, {}),
        frontend=top.get("frontend", False),
        offline=top.get("offline", False),
    )
    check_requests(scenario)
    check_sizes(scenario)
    return scenario


def check_requests(scenario: s.Scenario) -> None:
    """Refuse what vLLM's frontend would refuse, since the engine behind it trusts its input."""
    sends = scenario.sends()
    if not sends and not any(isinstance(line, s.Load) for line in scenario.script):
        raise InputError(f"{scenario.name}: the script submits no request, so there is nothing to run.")
    kinds = rank_problems, connector_problems, frontend_problems
    if problem := next((it for kind in kinds for it in kind.problems(scenario)), None):
        raise InputError(f"{scenario.name}: {problem}.")
    if not scenario.model.mamba and (scenario.model.mamba_type or scenario.model.mamba_checkpoint_alignment):
        raise InputError(f"{scenario.name}, [model]: it describes Mamba state, and has none. Add `mamba = true`.")
    longest = scenario.setting("max_model_len")
    _at_least(2)(longest, f"{scenario.name}, [engine]: max_model_len")
    for send in sends:
        if len(send.prompt) + (not send.pooling) > longest:
            raise InputError(
                f"{send.place}: a prompt of {len(send.prompt)} tokens leaves no room in max_model_len "
                f"({longest}). Raise it under [engine]."
            )
        highest = max(send.prompt + send.says)
        if highest >= scenario.model.vocab_size:
            raise InputError(
                f"{send.place}: token {highest} is outside the vocabulary of {scenario.model.vocab_size}. "
                "Raise vocab_size under [model]."
            )
        if send.pooling != sends[0].pooling:
            raise InputError(f"{send.place}: an engine either pools or generates. Set `pooling` on all or none.")
