"""Make the three runs, judge them, and write the report. This process imports neither torch nor vLLM."""

import json
import platform
import signal
import subprocess
import sys
import time

from carried import host_packages, verdict
from carried.environment import environment_for
from vllm_trace.traces.format import layout
from vllm_trace.traces.format.archive import write_zip

REPORT, RECORDING, MANIFEST = "report.json", "recording.zip", "bundle.json"
_PACKER_SECONDS = 30
_LOG_LINES = 40
_NAME_THE_GPU = "import torch; torch.ones(1, device='cuda').item(); print(torch.cuda.get_device_name())"


class StepFailed(Exception):
    """A process of the check ended badly. The message has the end of what it printed."""


def wait_for_the_packer(trace):
    deadline = time.monotonic() + _PACKER_SECONDS
    while any(map(layout.is_recording, trace.glob("engine-*"))) and time.monotonic() < deadline:
        time.sleep(0.1)


def is_whole(trace):
    """Whether the packer has stored all up to the engine's shutdown."""
    return all((trace / "engine-0" / mark).exists() for mark in (layout.CLEAN, layout.SEALED))


class Check:
    def __init__(self, bundle, scratch, arguments):
        self._scratch = scratch
        self._output = arguments.output.absolute()
        self._device = arguments.device
        self._deadline = time.monotonic() + arguments.timeout
        self._host = host_packages.host_distributions(it for it in sys.path if it != str(bundle))
        self._environment = environment_for(self._device, [bundle, scratch / "host"], scratch)
        self.report = {
            "vllm": json.loads((bundle / MANIFEST).read_text())["vllm"],
            "device": self._device,
            "python": platform.python_version(),
            **{name: self._host[name].version if name in self._host else None for name in host_packages.ROOTS},
            "runs": {},
        }

    def run(self):
        """Returns the problems."""
        for name in host_packages.ROOTS:
            if name not in self._host:
                raise StepFailed(f"{sys.executable} has no {name}. Run the bundle with a Python that has it.")
        host_packages.link_into(self._scratch / "host", self._host.values())
        if self._device == "cuda":
            advice = "torch can't use a GPU here. With --device cpu the bundle runs without one."
            self.report["gpu"] = self._python("gpu", advice, "-c", _NAME_THE_GPU).splitlines()[-1]
        for mode in verdict.MODES:
            self.report["runs"][mode] = self._serve(mode)
        if self._device == "cpu":
            folder = self._scratch / "unrecorded"
            self._environment["TRITON_INTERPRET"] = "0"
            self._python("kernels", "A kernel does not compile for an H100.", "-m", "carried.kernels", folder)
            self.report["compiled_kernels"] = json.loads((folder / "compiled.json").read_text())
        problems = verdict.problems(self.report["runs"], self._device)
        if not is_whole(self._scratch / "recorded/trace"):
            problems.append("The recorded run left no whole trace. recorded.log has the recorder's messages.")
        return problems

    def _serve(self, mode):
        folder = self._scratch / mode
        folder.mkdir()
        try:
            self._python(mode, f"The {mode} run failed.", "-m", "carried.run", mode, folder)
        finally:
            wait_for_the_packer(folder / "trace")
            if mode == "recorded" and (folder / "trace").exists():
                write_zip(folder / "trace", self._output / RECORDING)
        return json.loads((folder / "result.json").read_text())

    def _python(self, name, if_it_fails, *arguments):
        """Returns what it printed. With -S it sees only the packages on PYTHONPATH."""
        print(f"Running: {name}", file=sys.stderr, flush=True)
        log = self._output / f"{name}.log"
        with log.open("wb") as file:
            command = [sys.executable, "-S", "-P", *arguments]
            process = subprocess.Popen(command, env=self._environment, cwd=self._scratch, stdout=file, stderr=file)
            try:
                status = process.wait(self._deadline - time.monotonic())
                ending = status and f"It ended with status {status}."
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGABRT)  # Python then prints where each thread stands
                time.sleep(2)
                ending = "It was still running when --timeout was over."
            finally:
                process.kill()
        printed = log.read_text(errors="replace")
        if ending:
            last_lines = "\n".join(f"    {line[:300]}" for line in printed.splitlines()[-_LOG_LINES:])
            raise StepFailed(f"{if_it_fails} {ending} The end of {log.name}:\n{last_lines}")
        return printed


def report_text(report):
    device = report.get("gpu", report["device"])
    versions = f"Python {report['python']}, torch {report['torch']}, Triton {report['triton']}"
    lines = [f"{'FAILED' if report['problems'] else 'PASSED'}  vLLM {report['vllm']} on {device}; {versions}"]
    for mode, run in report["runs"].items():
        tokens = sum(map(len, run["tokens"].values()))
        lines.append(f"  {mode:<11} {run['batches']} batches, {tokens} tokens, {len(run['syncs'])} waits or reads")
    if recorded := report["runs"].get("recorded"):
        lines.append("  with " + ", ".join(f"{count} {what}" for what, count in recorded["met"].items()))
    if compiled := report.get("compiled_kernels"):
        lines.append(f"  {len(compiled)} Triton kernels were interpreted, and then compiled for an H100")
    return "\n".join([*lines, *report["problems"]]) + "\n"


def main(bundle, scratch, arguments):
    """Returns the exit code."""
    check = Check(bundle, scratch, arguments)
    try:
        problems = check.run()
    except StepFailed as error:
        problems = [str(error)]
    report = {**check.report, "problems": problems}
    (arguments.output / REPORT).write_text(json.dumps(report, indent=1))
    (arguments.output / "report.txt").write_text(report_text(report))
    print(report_text(report), end="")
    if not problems:
        print(f"Next, in a clone of vllm-trace: python tests/gpu_check replay {arguments.output}")
    return 1 if problems else 0
