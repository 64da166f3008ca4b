"""An engine of a real server's size, with the worker: 1,024 requests, 128k tokens and 100,000 blocks."""

import re
from pathlib import Path

from tests.support import events_of, scenario, with_runner
from tests.support.known_cases import ending_of, expected, moved_to
from vllm_trace.traces import events as ev

REQUESTS, TOKENS, BUDGET = 1024, 131_072, 8192
SIZE = f"""max_num_seqs = {REQUESTS}
max_model_len = {TOKENS}
max_num_batched_tokens = {BUDGET}
num_gpu_blocks_override = 100000
"""
MOST_BYTES = 4 * 10**9

# Two of them need a prompt that is chunked, which now takes a longer one.
FOUNDING_BUGS = {
    "42492-reused-id-assert": ("200-219", f"200-{200 + BUDGET + 3}"),
    "42760-missing-previous-row": ("20-43", f"20-{20 + BUDGET + 7}"),
    "42490-placeholder-reaches-model": ("", ""),
    "43226-late-kv-transfer": ("", ""),
}


def assert_the_bug_ends_as_on_a_small_engine(session, name, release, folder):
    source = moved_to(release, name, folder)
    script, _, settings = source.read_text().replace(*FOUNDING_BUGS[name]).partition("[engine]\n")
    source.write_text(f"{script}\n[engine]\n{SIZE}{re.sub('max_num_batched_tokens = .*', '', settings)}")
    result = session.replay(source, worker=True)
    assert (ending_of(result), result.worker) == (expected(name, release), True), (name, result.reason)


def run_full(session, release, runner, folder):
    """Every slot is taken, and one request is nearly as long as the limit. Returns the engine's peak memory."""
    longest = " ".join(["100-30099"] * 4 + [f"100-{100 + TOKENS - 120_010}"])
    script = [f'{{do="submit", id="r{n}", prompt="{n + 5}-{n + 10}", max_tokens=22}},' for n in range(REQUESTS - 1)]
    script.append(f'{{do="submit", id="long", prompt="{longest}", max_tokens=4}},')
    settings = with_runner(f"[engine]\nasync_scheduling = true\n{SIZE}", runner)
    trace = folder / f"full-{runner}"
    result = session.replay(scenario(folder, release, "\n".join(script), settings), worker=True, output=trace)
    assert (result.outcome, result.worker) == ("clean", True), result.reason
    batches = [it.event for it in events_of(trace, ev.Schedule)]
    assert max(len(it.req_ids) for it in batches) == REQUESTS
    assert max(max(it.num_computed_tokens, default=0) for it in batches) > TOKENS - 16
    status = Path(f"/proc/{session.engines.get(release).process.start().pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
