"""How well `trace replay --set` predicts a live CPU server. It needs an otherwise idle machine. See docs/figures.md."""

import argparse
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

from inside import print_row

import vllm_trace
from tests.support.serving import ask, recorded_server

PLACES = ("France", "Japan", "Kenya", "Peru", "Norway", "Egypt", "Canada", "Nepal")
SEATS, BURSTS, SECONDS_APART = 6, 8, 6.0


def traffic(seed: int) -> list[tuple[float, dict, int | None]]:
    """Bursts of requests. Some have a stop string, and some clients hang up."""
    rng, requests = random.Random(seed), []
    for burst in range(BURSTS):
        for _ in range(rng.randint(4, 9)):
            filler, place = "Think it over. " * rng.randrange(4), rng.choice(PLACES)
            prompt = f"Question {len(requests)}. {filler}The capital of {place} is"
            body = {
                "prompt": prompt,
                "max_tokens": rng.randint(8, 24),
                "temperature": 0,
                "ignore_eos": True,
                "stream": True,
            }
            body |= {"stop": [" the"]} if rng.random() < 0.15 else {}
            requests.append((burst * SECONDS_APART + rng.uniform(0, 1.5), body, 3 if rng.random() < 0.05 else None))
    return requests


def serve(trace: Path, release: str, seats: int, seed: int) -> None:
    def send(due: float, body: dict, hang_up_after: int | None) -> None:
        time.sleep(max(began + due - time.monotonic(), 0))
        ask(port, "/v1/completions", body, hang_up_after)

    flags = [
        "--max-model-len",
        "128",
        "--max-num-seqs",
        str(seats),
        "--num-gpu-blocks-override",
        "64",
        "--block-size",
        "16",
    ]
    with recorded_server(trace, ["--vllm", release, "--no-follow"], flags, usual=[]) as port:
        requests, began = traffic(seed), time.monotonic()
        with ThreadPoolExecutor(len(requests)) as pool:
            list(pool.map(lambda it: send(*it), requests))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="keep the recordings here, for another run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, vllm_trace.Session() as session:
        traces = {it: Path(options.folder or temporary, f"seats-{it}") for it in (SEATS, SEATS // 2)}
        for seats, trace in traces.items():
            if not trace.exists():
                serve(trace, options.release, seats, options.seed)
        print_row(
            "max_num_seqs",
            "Requests",
            "Median, live",
            "Predicted",
            "p95, live",
            "Predicted",
            "A step's error",
            is_header=True,
        )
        for seats, trace in traces.items():
            answer = session.what_if(traces[SEATS], {"max_num_seqs": seats}).what_if
            live, cells = vllm_trace.stats(vllm_trace.open_trace(trace)).figures, []
            for name in ("latency_p50", "latency_p95"):
                real, predicted = getattr(live, name), getattr(answer.predicted, name)
                cells += [f"{real:.2f} s", f"{predicted:.2f} s ({predicted / real - 1:+.0%})"]
            print_row(seats, live.requests, *cells, f"{answer.step_time_error:.0%}")


if __name__ == "__main__":
    main()
