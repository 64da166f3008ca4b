"""One small scenario for each feature of vLLM. The table in docs/worker.md says which replay in the worker."""

import re

from tests.support import ROOT, events_of, scenario
from vllm_trace.traces import events as ev

PAGE = ROOT / "docs/worker.md"
TABLE = re.compile(r"(?m)^\| Feature .*\n(\|.*\n)+")
ASYNC = "[engine]\nasync_scheduling = true\n"
NOT_IN_THE_RELEASE = "not in this release"
GRAPHS = """enforce_eager = false
compilation_config = {mode=0, cudagraph_mode="FULL_DECODE_ONLY", cudagraph_capture_sizes=[4]}
"""


def requests(a="", b="", c="", tokens="max_tokens=24"):
    """`c` comes late, and shares its first 32 tokens with `a`."""
    return f"""
    {{do="submit", id="a", prompt="100-139", {tokens}{a}}}, {{do="submit", id="b", prompt="200-229", {tokens}{b}}},
    {{do="step", times=4}}, {{do="submit", id="c", prompt="100-131 7 8", {tokens}{c}}},"""


def drafter(method, more=""):
    config = f'speculative_config = {{method="{method}", num_speculative_tokens=3{more}}}'
    return f"{config}\n[model]\nwrong_draft_every = 4"


def happens(kind, test):
    return lambda events: any(isinstance(it.event, kind) and test(it.event) for it in events)


def starts(request_id, position):
    def test(event):
        return (request_id, position) in zip(event.req_ids, event.num_computed_tokens, strict=True)

    return happens(ev.Schedule, lambda it: request_id in it.new_req_ids and test(it))


accepts_drafts = happens(ev.ModelOutput, lambda it: any(len(tokens) > 1 for tokens in it.token_ids))
two_groups = happens(ev.Schedule, lambda it: any(len(blocks or ()) == 2 for blocks in it.block_ids))
CAT, DOG = (f', images=[{{name="{name}", at=18, length=10}}]' for name in ("cat", "dog"))
SESSION = '{do="update", id="a", prompt="50-55", max_tokens=24}, {do="drain"}, {do="close", id="a"},'

# Each has its script, its settings, and a test that the feature really came into play.
FEATURES = {
    "Speculation: n-gram": (requests(), "[engine]\n" + drafter("ngram", ", prompt_lookup_max=2"), accepts_drafts),
    "Speculation: n-gram on the GPU": (
        requests(),
        ASYNC + drafter("ngram_gpu", ", prompt_lookup_max=2"),
        accepts_drafts,
    ),
    "Speculation: draft model": (requests(), ASYNC + drafter("draft_model"), accepts_drafts),
    "Speculation: EAGLE": (requests(), ASYNC + drafter("eagle"), accepts_drafts),
    "Structured output": (
        requests(b=', sampling={structured_outputs={regex="[a-f]{30}"}}'),
        ASYNC,
        happens(ev.Answer, lambda it: it.name == ev.GRAMMAR_ACCEPT),
    ),
    "Chunked prefill": (
        requests(),
        f"{ASYNC}max_num_batched_tokens = 16",
        happens(ev.ModelOutput, lambda it: it.sampled().get("a", []) == [] and "a" in it.req_ids),
    ),
    "Prefix caching": (requests(), ASYNC, starts("c", 32)),
    "Preemption": (
        requests(),
        f"{ASYNC}num_gpu_blocks_override = 8\nmax_model_len = 96",
        happens(ev.Schedule, lambda it: it.preempted_req_ids),
    ),
    "Priorities": (
        requests(a=", priority=1"),
        f'{ASYNC}scheduling_policy = "priority"',
        happens(ev.Schedule, lambda it: it.new_req_ids == ["b", "a"]),
    ),
    "Streaming input": (
        requests(a=", resumable=true") + '{do="drain"},' + SESSION,
        "",
        happens(ev.Schedule, lambda it: it.new_req_ids == ["a"]),
    ),
    "Pooling": (
        requests(tokens="pooling=true"),
        f"{ASYNC}max_num_batched_tokens = 16",
        happens(ev.ModelOutput, lambda it: "pooler_output" in it.fields),
    ),
    "Sliding-window and full attention": (requests(), f"{ASYNC}[model]\nsliding_window = 24", two_groups),
    "Mamba and full attention": (requests(), f"{ASYNC}[model]\nmamba = true", two_groups),
    "LoRA": (requests(a=', lora="one"', c=', lora="two"'), f"{ASYNC}max_loras = 2", starts("c", 0)),
    "Images": (requests(a=CAT, c=DOG), ASYNC, starts("c", 16)),
    "M-RoPE": (requests(a=CAT, c=DOG), f"{ASYNC}max_num_batched_tokens = 24\n[model]\nmrope = true", starts("c", 16)),
    "Prompt embeddings": (
        requests(b=', embeddings="x"'),
        "",
        happens(ev.Submit, lambda it: "prompt_embeds" in it.fields),
    ),
    "CUDA graphs for decodes": (requests(), ASYNC + GRAPHS, starts("c", 32)),
    "Asynchronous KV loads": (requests(b=", kv_load=16"), ASYNC, starts("b", 16)),
    "Tensor parallelism": (requests(), f"{ASYNC}tensor_parallel_size = 8", starts("c", 32)),
    "Pipeline parallelism": (requests(), f"{ASYNC}pipeline_parallel_size = 2", starts("c", 32)),
}


def replays_in_the_worker(session, feature, release, folder):
    """It must replay exactly in the scheduler. In the worker it must do so too, or be refused with a reason.

    Returns the table's cell.
    """
    script, settings, came_into_play = FEATURES[feature]
    source = scenario(folder, release, script, settings)
    in_worker = session.replay(source, worker=True, output=folder / "worker")
    if "ValidationError" in in_worker.reason:
        return NOT_IN_THE_RELEASE
    if in_worker.outcome == "unknown":
        assert (in_worker.exit_code, in_worker.findings) == (125, ())
        assert "the worker can't be replayed with" in in_worker.reason.lower(), in_worker.reason
    else:
        again = session.replay(folder / "worker", worker=True)
        assert (in_worker.outcome, again.outcome, again.exact) == ("clean", "clean", True), again.reason
    ran = session.replay(source, worker=False, output=folder / "core")
    again = session.replay(folder / "core")
    assert (ran.outcome, again.outcome, again.exact) == ("clean", "clean", True), (ran.reason, again.reason)
    assert came_into_play(events_of(folder / "core"))
    return "yes" if in_worker.outcome == "clean" else "no"


def documented(feature, release):
    header, _, *rows = (line.strip("| ").split(" | ") for line in TABLE.search(PAGE.read_text())[0].splitlines())
    column = next(number for number, title in enumerate(header) if release in title)
    return next(row[column] for row in rows if row[0] == feature)
