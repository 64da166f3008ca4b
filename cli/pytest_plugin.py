"""The pytest plugin: scenarios and traces as tests, and the fixture that exported tests use. See docs/regressions.md.

pytest loads it wherever the package is installed, so it imports little, and collects nothing until it is asked to.
"""

import base64
import contextlib
import hashlib
import importlib.metadata
import importlib.util
import io
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest


@dataclass(frozen=True)
class EngineChoice:
    engine: str | None
    """As for --vllm. None stands for each input's own release."""
    description: str


_REQUIREMENTS = "requirements/common.txt"
_OWN = "own"
_SESSION = pytest.StashKey[Any]()
_CHOICE = pytest.StashKey[EngineChoice]()
_TESTED = "vllm-trace tested"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vllm-trace")
    engine = f"Run scenarios and traces as tests on this release, checkout or revision, or each on its `{_OWN}`."
    group.addoption("--trace-vllm", metavar="ENGINE", help=engine)
    group.addoption("--trace-patch", metavar="FILE", action="append", default=[], help="Apply this diff. Repeatable.")
    group.addoption(
        "--trace-skip-inconclusive", action="store_true", help="Skip what can't be judged, and don't fail it."
    )
    parser.addini("trace_vllm", "The default of --trace-vllm. A checkout's path is relative to the root folder.")


def _engine(config: pytest.Config) -> str | None:
    given, usual = config.getoption("trace_vllm"), config.getini("trace_vllm")
    return str(given or (config.rootpath / usual if usual.startswith(".") else usual)) or None


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if _engine(parent.config) is not None and _is_an_input(file_path):
        return _InputFile.from_parent(parent, path=file_path)
    return None


def _is_an_input(path: Path) -> bool:
    """Whether this is a scenario, a zipped trace, or the manifest that stands for a trace folder."""
    from vllm_trace.traces.format.layout import MANIFEST

    with contextlib.suppress(OSError, zipfile.BadZipFile):
        if path.suffix.lower() == ".toml":
            text = path.read_bytes().replace(b"\0", b"")
            return bool(re.search(rb"""(?m)^\W*script["']?\s*=\s*\[|^\s*\[\[script\]\]|\{\s*do\s*=""", text))
        if path.suffix.lower() == ".zip":
            with path.open("rb") as file:
                is_at_the_head = MANIFEST.encode() in file.read(4096)
                return is_at_the_head or any(MANIFEST in it for it in zipfile.ZipFile(file).namelist())
    return path.name == MANIFEST and any(path.parent.glob("engine-*"))


class _InputFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield _ReplayTest.from_parent(self, name="replay")


class _ReplayTest(pytest.Item):
    def runtest(self) -> None:
        _require_clean(self, self.path.parent if self.path.suffix == ".json" else self.path)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, os.path.relpath(self.path, self.config.rootpath)


@pytest.fixture
def replay_cleanly(request: pytest.FixtureRequest, tmp_path: Path) -> Callable[..., None]:
    """Replay a scenario's text, or a path, and fail unless it is clean. Takes the options of `Session.replay`."""

    def replay(source: str | os.PathLike[str], **options: Any) -> None:
        __tracebackhide__ = True
        if isinstance(source, str) and "\n" in source:
            (tmp_path / "scenario.toml").write_text(source, "utf-8")
            source = tmp_path / "scenario.toml"
        _require_clean(request.node, source, **options)

    return replay


def _choose_engine(config: pytest.Config) -> EngineChoice:
    """The engine that was named, else the vLLM at hand, else each input's own release."""
    engine = _engine(config)
    if engine is not None:
        return EngineChoice(None, "the input's own release") if engine == _OWN else EngineChoice(engine, "as named")
    scratch = tempfile.TemporaryDirectory(prefix="installed-vllm-")
    config.add_cleanup(scratch.cleanup)
    found = vllm_at_hand([config.invocation_params.dir, config.rootpath], Path(scratch.name))
    fallback = "the input's own release, since no vLLM is at hand; name yours with --trace-vllm"
    return found or EngineChoice(None, fallback)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Say which vLLM was tested. That travels in the reports, so that it comes back from pytest-xdist's workers."""
    reports = (report for outcome in terminalreporter.stats.values() for report in outcome)
    properties = (it for report in reports for it in getattr(report, "user_properties", ()))
    for tested in sorted({value for name, value in properties if name == _TESTED}):
        terminalreporter.write_line(f"{_TESTED} {tested}")


def _require_clean(item: pytest.Item, source: str | os.PathLike[str], **options: Any) -> None:
    from vllm_trace.cli.reports.replay import print_report
    from vllm_trace.replayer.session import Session
    from vllm_trace.traces.errors import TraceError

    __tracebackhide__ = True
    config = item.config
    if _SESSION not in config.stash:
        config.stash[_CHOICE] = _choose_engine(config)
        config.stash[_SESSION] = Session()
        config.add_cleanup(config.stash[_SESSION].close)
    choice, patches = config.stash[_CHOICE], config.getoption("trace_patch")
    why = "as the test says" if "vllm" in options else choice.description
    options = {"vllm": choice.engine, "patches": patches, "bisect": True, **options}
    try:
        result = config.stash[_SESSION].replay(source, **options)
    except TraceError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    patched = "".join(f" + {it}" for it in options["patches"])
    item.user_properties.append((_TESTED, f"vLLM {result.vllm or options['vllm']}{patched} ({why})"))
    if result.outcome == "unknown" and config.getoption("trace_skip_inconclusive"):
        pytest.skip(result.reason)
    if result.outcome != "clean":
        with contextlib.redirect_stdout(io.StringIO()) as report:
            print_report(result, Path(source).name, patches)
        pytest.fail(report.getvalue(), pytrace=False)


def vllm_at_hand(folders: list[Path], scratch: Path) -> EngineChoice | None:
    """The checkout that one of the folders lies in, else the vLLM that this Python would import."""
    for folder in (it for start in folders for it in (start, *start.parents)):
        if (folder / "vllm/__init__.py").is_file() and (folder / "vllm/v1").is_dir():
            return EngineChoice(str(folder), "the checkout that pytest runs in")
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        return None
    package = Path(spec.origin).parent
    installed = next(iter(importlib.metadata.distributions(name="vllm", path=[str(package.parent)])), None)
    if installed is None or (package.parent / _REQUIREMENTS).is_file():
        return EngineChoice(str(package.parent), "the checkout that this Python imports")
    description = f"{installed.version} as installed in {package}"
    if re.fullmatch(r"[\d.]+", installed.version) and _is_unedited(installed):
        return EngineChoice(installed.version, description)
    (scratch / "vllm").symlink_to(package)
    (scratch / _REQUIREMENTS).parent.mkdir()
    (scratch / _REQUIREMENTS).write_text("\n".join(it for it in installed.requires or () if "extra ==" not in it))
    return EngineChoice(str(scratch), description)


def _is_unedited(installed: importlib.metadata.Distribution) -> bool:
    """Whether vLLM came from a package index, and every Python file is as it was installed."""
    sources = [it for it in installed.files or () if it.suffix == ".py"]
    for file in sources:
        if file.hash is None or not Path(file.locate()).is_file():
            return False
        digest = hashlib.new(file.hash.mode, file.read_binary()).digest()
        if base64.urlsafe_b64encode(digest).rstrip(b"=").decode() != file.hash.value:
            return False
    return bool(sources) and installed.read_text("direct_url.json") is None
