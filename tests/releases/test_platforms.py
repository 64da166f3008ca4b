"""A maintainer's laptop may be a Mac or an ARM machine. Nothing is run there, but all that we install must exist."""

import sys
import tomllib

import pytest

from tests.support import NEWEST, ROOT, in_matrix, source_of
from vllm_trace.engine.provision import requirements
from vllm_trace.engine.provision.dependencies import TORCH, pinned_set_for
from vllm_trace.engine.provision.installer import run_uv
from vllm_trace.engine.provision.releases import requirements_of


@pytest.mark.parametrize("python", ["3.11", "3.13"])
@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "aarch64-manylinux_2_31"])
def test_every_package_has_a_wheel(monkeypatch, platform, python):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")

    def resolve(requirements, *options):
        target = (f"--python-platform={platform}", f"--python-version={python}", "--only-binary=:all:")
        return run_uv("pip", "compile", "-", "--python", sys.executable, *target, *options, stdin=requirements)

    own = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert "pyarrow==" in resolve("\n".join(own))
    for pins in sorted(ROOT.glob("engine/provision/*.txt")):
        resolved = resolve(f"{pins.read_text()}\ntorch=={TORCH}", "--no-deps")
        assert "\nxgrammar==" in resolved and f"\ntorch=={TORCH}" in resolved
    for release in ("0.17.1", NEWEST):
        lines = requirements_of(source_of(release))
        pins = requirements.versions_in(pinned_set_for(source_of(release), lines).read_text(), python)
        own = requirements.unmet(requirements.needed(lines, python), pins)
        assert len(resolve("\n".join(map(str, own)), "--no-deps").split("==")) == len(own) + 1


@pytest.mark.parametrize("release", [in_matrix("0.17.1"), NEWEST])
def test_a_replay_has_no_triton_even_with_the_worker(session, tmp_path, release):
    code = tmp_path / "no_triton.py"
    code.write_text("import importlib.util\nassert importlib.util.find_spec('triton') is None\n")
    result = session.replay("example:42492-reused-id-silent", vllm=release, worker=True, code=[code])
    assert (result.outcome, result.worker) == ("failed", True), result.reason
