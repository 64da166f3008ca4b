"""Which statements a change touches, and whether they ran. The changed text is really compiled with probes, and run."""

import textwrap

import pytest

from vllm_trace.engine import line_probes
from vllm_trace.engine.provision.changes import ChangedLine, change_of, in_words
from vllm_trace.traces.errors import CannotJudge

OLD = textwrap.dedent('''\
    LIMIT = 4


    class Pool:
        """Blocks."""

        def take(self, count: int, spare=0):
            left = LIMIT - count
            if left < 0:
                self.short = True
                left = 0
            else:
                self.short = False
            return left

        def reset(self):
            self.short = None
''')


def changed(old, new):
    assert OLD.count(old) == 1
    text = OLD.replace(old, new)
    return change_of({"vllm/pool.py": (OLD, text)}), text


def run(text, code, monkeypatch):
    monkeypatch.setattr(line_probes, "_ran_once", set())
    line_probes.install()
    line_probes.start()
    exec(line_probes.compile_with_probes(text.encode(), "pool.py", "vllm/pool.py"), names := {})
    exec(code, names)
    return line_probes.lines_run()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LIMIT = 4", "# The most.\nLIMIT = (\n    4\n)"),
        ('"""Blocks."""', '"""A pool\n    of blocks."""'),
        ("count: int, spare=0)", "count: float, spare=0) -> int"),
        ("LIMIT = 4", "LIMIT = 4\nif TYPE_CHECKING:\n    import torch"),
    ],
)
def test_what_cannot_change_behaviour_is_no_change(old, new):
    assert not changed(old, new)[0].lines


@pytest.mark.parametrize(
    ("old", "new", "line", "function", "missing", "reaching"),
    [
        ("left = 0", "left = 1", 11, "Pool.take", "Pool().take(1)", "Pool().take(9)"),
        ("left < 0", "left <= 0", 9, "Pool.take", "Pool().reset()", "Pool().take(1)"),
        ("spare=0", "spare=1", 7, "Pool.take", "Pool().reset()", "Pool().take(1)"),
        ("            self.short = True\n", "", 10, "Pool.take", "Pool().take(1)", "Pool().take(9)"),
        ("            left = 0\n", "", 10, "Pool.take", "Pool().take(1)", "Pool().take(9)"),
        ("        else:\n            self.short = False\n", "", 9, "Pool.take", "Pool().reset()", "Pool().take(1)"),
        ("self.short = None", "...", 16, "Pool.reset", "Pool().take(1)", "Pool().reset()"),
        ("LIMIT = 4", "LIMIT = 5", 1, "", "", "Pool().take(1)"),
    ],
)
def test_a_changed_line_counts_only_once_a_run_gets_there(monkeypatch, old, new, line, function, missing, reaching):
    change, text = changed(old, new)
    assert list(change.lines) == [ChangedLine("vllm/pool.py", line, function)]
    assert change.never_ran(run(text, missing, monkeypatch)) == list(change.lines)
    assert change.never_ran(run(text, reaching, monkeypatch)) == []


def test_a_function_is_judged_if_some_of_its_changed_lines_ran(monkeypatch):
    change, text = changed("        return left", "        if count == 77:\n            left = 1\n        return left")
    ran = run(text, "Pool().take(1)", monkeypatch)
    assert ([it.line for it in change.not_run(ran)], change.never_ran(ran)) == ([15], [])


def test_probes_keep_docstrings_and_line_numbers(monkeypatch):
    run(OLD, "assert Pool.__doc__ == 'Blocks.' and Pool.reset.__code__.co_firstlineno == 16", monkeypatch)
    with pytest.raises(TypeError) as raised:
        run(OLD, "Pool().take(None)", monkeypatch)
    assert raised.traceback[-1].lineno + 1 == 8


def test_what_is_not_python_never_runs():
    change = change_of({"vllm/a.json": ("1", "2"), "vllm/README.md": ("1", "2")}, ["csrc/cache.cu"])
    assert in_words(change.never_ran(set())) == "csrc/cache.cu; vllm/a.json"


def test_a_syntax_error_is_named():
    with pytest.raises(CannotJudge, match=r"vllm/pool\.py with a syntax error.*line 1"):
        changed("LIMIT = 4", "LIMIT = = 4")
