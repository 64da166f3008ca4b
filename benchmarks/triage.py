"""How many publicly reported crashes `trace triage` reproduces, from only a version and a traceback.

The reports are in reports.toml, and the list of known bugs is switched off. See docs/figures.md.
"""

import argparse
import tempfile
import tomllib
from pathlib import Path

from inside import print_row

import vllm_trace


def log_of(report: dict) -> str:
    lines = [f"vLLM Version: {report['vllm']}", "Traceback (most recent call last):"]
    lines += ['  File "{}", in {}'.format(*it.split(" in ")) for it in report.get("callers", ())]
    lines += ['  File "{file}", line {line}, in {function}'.format(**report), report.get("exception", "")]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", help="run only these reports")
    parser.add_argument("--minutes", type=float, default=4.5)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--folder", type=Path, help="keep the scenarios here")
    options = parser.parse_args()
    how = {"seed": options.seed, "minutes": options.minutes, "jobs": options.jobs, "known": False}
    print_row("Report", "vLLM", "Function", "Seconds", "The scenario needs", is_header=True)
    for report in tomllib.loads(Path(__file__).with_name("reports.toml").read_text())["report"]:
        number = report["url"].rpartition("/")[2].partition("#")[0]
        if number in options.numbers or not options.numbers:
            with vllm_trace.Session() as session, tempfile.TemporaryDirectory() as temporary:
                done = session.triage(log_of(report), output=Path(options.folder or temporary, number), **how)
            found = (", ".join(done.needs) or "nothing special") if done.reproducer else f"Not found. {done.reason}"
            print_row(number, report["vllm"], report["function"], f"{done.seconds:.0f}", found)


if __name__ == "__main__":
    main()
