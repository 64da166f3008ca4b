"""One process steps several engines, and a baseline's run comes from the cache the second time."""

import pytest

from tests.support import case
from vllm_trace.replayer.pool.engines import Engine
from vllm_trace.replayer.protocol import Job
from vllm_trace.traces.scenario.reader import read_scenario


def test_engines_that_are_stepped_in_turn_run_as_each_does_alone(session):
    names = ("42492-reused-id-assert", "43226-late", "placeholder-after-a-pause", "49377")
    jobs = [Job(read_scenario(case(name)), worker=True).collecting(checksums=True) for name in names]
    engine = session.engines.get("0.17.1")
    alone = [engine.run(job, "") for job in jobs]
    assert len({run.signature for run in alone}) > 2
    assert [run.obstacle for run in alone] == [None] * len(jobs)
    assert engine.call("replayer.run.job:run_jobs", *jobs) == alone


@pytest.mark.parametrize("source", ["example:43226", case("43226")])
def test_a_baseline_is_run_only_once(session, source, monkeypatch):
    first = session.replay(source, patches=["example:43226-fix"])
    called, call = set(), Engine.call

    def noting_the_call(engine, *arguments, **options):
        called.add(engine.process.label)
        return call(engine, *arguments, **options)

    monkeypatch.setattr(Engine, "call", noting_the_call)
    assert session.replay(source, patches=["example:43226-fix"]) == first
    assert called == {"patched vLLM 0.20.1"}
