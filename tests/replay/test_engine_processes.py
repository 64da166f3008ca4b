"""One process steps several engines, a lost one is replaced, and a baseline's run is cached."""

import threading

import pytest

from tests.support import NEWEST, case
from vllm_trace.engine.process.launch import ProcessDied
from vllm_trace.replayer.pool.engines import Engine
from vllm_trace.replayer.pool.local import LocalPool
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


def test_a_pool_that_is_closed_in_mid_work_leaves_the_session_its_engines(session):
    job, engine = Job(read_scenario(case("healthy-preemption"))), session.engines.get(NEWEST)
    before, process = engine.run(job, ""), engine.process.start()
    pool, has_begun = LocalPool(1, print, session.engines), threading.Event()

    def work(slot):
        has_begun.set()
        while not (slot.is_closed and engine.process._is_interrupted):
            pass
        return engine.run(job, "")

    pending = pool.submit(work)
    has_begun.wait()
    pool.close()
    assert isinstance(pending.exception(), ProcessDied)
    assert engine.run(job, "") == before
    assert engine.process.start() is process


def test_a_process_that_has_died_between_two_replays_is_replaced(session):
    before = session.replay(case("43226-late"))
    process = session.engines.get(before.vllm).process.start()
    process.kill()
    process.wait()
    assert session.replay(case("43226-late")) == before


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
