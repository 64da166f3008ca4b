"""`trace record` around any command, and VLLMTRACE_DIR where the command can't be wrapped."""

import os
import signal
import subprocess
import sys
import sysconfig
import time
from importlib.metadata import distributions

import vllm_trace
from tests.support import NEWEST, TESTS, TRACE, assert_refused, record_script, trace
from vllm_trace.engine.process.package_copy import package_copy
from vllm_trace.engine.provision.releases import provision


def test_a_command_without_an_engine_is_said_so_and_leaves_nothing(tmp_path):
    done = trace(
        "record", "--", sys.executable, "-c", "print(input()); raise SystemExit(7)", input="hi\n", cwd=tmp_path
    )
    assert (done.returncode, done.stdout) == (7, "hi\n")
    assert "started no vLLM engine" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_command_that_does_not_exist(tmp_path):
    assert_refused(trace("record", "--", "no-such-program", cwd=tmp_path), "no-such-program can't be started")
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_and_the_command_is_not_started(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/trace.json").write_text("mine")
    assert_refused(trace("record", "-o", "old", "--", "touch", "started", cwd=tmp_path), "already exists")
    assert_refused(trace("replay", "example:42492", "-o", "old", cwd=tmp_path), "already exists")
    assert [it.name for it in tmp_path.rglob("*")] == ["old", "trace.json"]
    assert (tmp_path / "old/trace.json").read_text() == "mine"


def test_a_size_that_is_none_is_refused_before_the_command_starts(tmp_path):
    assert_refused(trace("record", "--keep", "2 gigs", "--", "touch", "started", cwd=tmp_path), "--keep", "500MB")
    assert_refused(
        trace("record", "--", "touch", "started", env={"VLLMTRACE_KEEP": "0"}, cwd=tmp_path), "VLLMTRACE_KEEP"
    )
    assert not list(tmp_path.iterdir())


def test_the_options_reach_the_command_as_variables(tmp_path):
    flags = ["--keep", "1.5 GiB", "--redact", "--no-follow"]
    done = trace(
        "record", *flags, "--", "sh", "-c", "echo $VLLMTRACE_KEEP $VLLMTRACE_REDACT $VLLMTRACE_FOLLOW", cwd=tmp_path
    )
    assert done.stdout == "1610612736 1 0\n"


def test_signals_are_passed_on(tmp_path):
    for handler, status in (("lambda *args: sys.exit(42)", 42), ("signal.SIG_DFL", -signal.SIGTERM)):
        code = f"import signal, sys; signal.signal(signal.SIGTERM, {handler}); print(flush=True); signal.pause()"
        command = [TRACE, "record", "--", sys.executable, "-c", code]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path) as process:
            process.stdout.readline()
            process.terminate()
            assert process.wait(60) == status


def test_the_commands_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.theirs = 'ran'")
    code = "import sys; print(sys.theirs)"
    done = trace("record", "--", sys.executable, "-c", code, env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path)
    assert done.stdout == "ran\n"


def test_a_zip_is_recorded_and_private(session, tmp_path):
    done = record_script("0.20.1", tmp_path / "run.zip", "stories.py", "mass_abort")
    assert done.stderr.endswith(f"Next: trace replay {tmp_path}/run.zip --bisect\n")
    assert [(it.name, it.stat().st_mode & 0o777) for it in tmp_path.iterdir()] == [("run.zip", 0o600)]
    assert vllm_trace.summarize(vllm_trace.open_trace(tmp_path / "run.zip")).ended == "clean"
    assert session.replay(tmp_path / "run.zip").exact


def test_vllmtrace_dir_records_through_the_installed_plugin(session, tmp_path):
    installed = provision(NEWEST, print)
    (ours,) = distributions(name="vllm-trace", path=[sysconfig.get_path("purelib")])
    with package_copy() as folder:
        metadata = folder / "vllm_trace-0.dist-info"
        metadata.mkdir()
        for name in ("METADATA", "entry_points.txt"):
            (metadata / name).write_text(ours.read_text(name))
        path = os.pathsep.join(map(str, (folder, installed.source, installed.torch)))
        environment = {**os.environ, "PYTHONPATH": path, "VLLMTRACE_DIR": "run", "VLLM_NO_USAGE_STATS": "1"}
        command = [installed.python, TESTS / "programs/stories.py", "mass_abort", "busy_connector"]
        subprocess.run(command, env=environment, cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 120
        while len(list(tmp_path.glob("run/*/sealed"))) < 2:
            assert time.monotonic() < deadline, "the packers never finished"
            time.sleep(0.2)
    assert not list(tmp_path.glob("run/*/*.spool"))
    assert [session.replay(tmp_path / "run", stream=it).outcome for it in "01"] == ["clean", "clean"]
