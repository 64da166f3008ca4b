"""Damaged and hostile copies of real traces and scenarios, which the readers must read or refuse."""

import contextlib
import random
import shutil
import tempfile
import traceback
import zipfile
from pathlib import Path

import vllm_trace
from tests.support import TESTS, write_trace
from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.queries import request_by_id, step_with_its_time
from vllm_trace.traces.format import layout, spools
from vllm_trace.traces.format.archive import write_zip
from vllm_trace.traces.format.checkpoints import pack_checkpoint
from vllm_trace.traces.format.seek import Steps
from vllm_trace.traces.inputs import EXAMPLES
from vllm_trace.traces.scenario.reader import read_scenario

SEEDS = [*sorted(TESTS.glob("samples/*.zip")), EXAMPLES / "43226.zip"]
ODD = [None, -1, 2**62, 1.5, True, "", "x", [], [[]], [None], {}, {"$": "x"}, {"fields": 1}, ["x"], [-7]]


def with_other_bytes(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 4, 30])):
        at = dice.randrange(len(data) + 1)
        data[at : at + dice.choice([1, 1, 1, 0, 8, len(data)])] = dice.choice([dice.randbytes(1), b"\xff" * 4, b""])
    return bytes(data)


def with_another_value(value, dice):
    if isinstance(value, dict | list) and value and dice.random() < 0.75:
        key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
        changed = value.copy()
        changed[key] = with_another_value(value[key], dice)
        return changed
    return dice.choice(ODD)


def with_other_events(events, dice):
    events = list(events)
    kinds = sorted({type(it.event) for it in events if it.event}, key=str)
    for kind in dice.choices(kinds, k=dice.choice([1, 1, 3])):
        at = dice.choice([n for n, it in enumerate(events) if isinstance(it.event, kind)])
        values, place = list(events[at].event), dice.randrange(len(kind._fields))
        values[place] = with_another_value(values[place], dice)
        events[at] = events[at]._replace(event=kind(*values))
    if dice.random() < 0.3:
        events.insert(dice.randrange(len(events)), events.pop(dice.randrange(len(events))))
    return events


def mutated(dice, folder):
    """Bytes are changed, or values under a right checksum."""
    seed, target, way = dice.choice(SEEDS), folder / "run", dice.randrange(6)
    if way == 0:
        (folder / "run.zip").write_bytes(with_other_bytes(seed.read_bytes(), dice))
        return folder / "run.zip"
    if way <= 2:
        zipfile.ZipFile(seed).extractall(target)
        victim = dice.choice(sorted(path for path in target.rglob("*") if path.is_file()))
        victim.write_bytes(with_other_bytes(victim.read_bytes(), dice))
    else:
        events = with_other_events(vllm_trace.open_trace(seed).events(), dice)
        stream = layout.new_stream(target)
        (stream / "000001.spool").write_bytes(spools.MAGIC + spools.block(map(spools.frame, events), 0))
        if way == 4:
            checkpoint = ev.Checkpoint(0, 0, getattr(events[0].event, "fields", {}), events[1:20], b"")
            (stream / "000001.checkpoint").write_bytes(pack_checkpoint(checkpoint))
            (stream / "000001.findings").write_text(str(dice.choice(ODD)))
        elif way == 5:
            with contextlib.suppress(Exception):  # most such values fit no column
                write_trace(folder / "packed", events)
                target = folder / "packed"
    if dice.random() < 0.2:
        write_zip(target, target := folder / "run.zip")
    return target


def read_in_every_way(path):
    trace = vllm_trace.open_trace(path)
    summary, steps = vllm_trace.summarize(trace), Steps(trace)
    trace.crash(), steps.at(steps.last)
    for request_id in summary.requests[:2]:
        vllm_trace.find_request(trace, request_id)
    for request_id in summary.requests[:1]:
        request_by_id(trace, request_id)
    vllm_trace.stats(trace), vllm_trace.find_requests(trace, slowest=2)
    step_with_its_time(trace, 2)


def fault_with(seed):
    """Bad input must raise InputError and nothing else."""
    dice, folder = random.Random(seed), Path(tempfile.mkdtemp())
    try:
        if seed % 8:
            read_in_every_way(mutated(dice, folder))
        else:
            text = dice.choice(sorted(TESTS.glob("cases/*.toml"))).read_bytes()
            (folder / "s.toml").write_bytes(with_other_bytes(text, dice))
            read_scenario(folder / "s.toml")
    except vllm_trace.InputError:
        pass
    except Exception:
        return traceback.format_exc(limit=-2)
    finally:
        shutil.rmtree(folder)
    return None
