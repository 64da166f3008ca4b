"""Rewrite the table in docs/worker.md that says which features replay in the worker."""

import tempfile
from pathlib import Path

import vllm_trace
from tests.support import SAMPLE
from tests.support.features import FEATURES, PAGE, TABLE, replays_in_the_worker


def main():
    lines = ["| Feature | " + " | ".join(f"Worker on {it}" for it in SAMPLE) + " |", "|---" * (len(SAMPLE) + 1) + "|"]
    with vllm_trace.Session() as session:
        for feature in FEATURES:
            cells = []
            for release in SAMPLE:
                with tempfile.TemporaryDirectory() as folder:
                    cells.append(replays_in_the_worker(session, feature, release, Path(folder)))
            lines.append(f"| {feature} | {' | '.join(cells)} |")
    PAGE.write_text(TABLE.sub("\n".join(lines) + "\n", PAGE.read_text()))


if __name__ == "__main__":
    raise SystemExit(main())
