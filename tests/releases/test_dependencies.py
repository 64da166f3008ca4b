"""An engine gets the packages that its own metadata asks for."""

import subprocess

from tests.support import NEWEST, source_of
from vllm_trace.engine.provision import dependencies, requirements


def test_the_gpus_packages_extras_and_other_pythons_are_left_out():
    lines = [
        "Some_Package>=1  # why",
        "-r other.txt",
        'six; python_version > "3.11"',
        "ray[cgraph]",
        "a @ git+file:///x",
    ]
    lines += ['audio; extra == "audio"', "numba==0.65.0", "torch==2.14.0", "a-kernel-never-heard-of==1"]
    assert list(map(str, requirements.needed(lines, "3.11"))) == ["some-package>=1", "numba==0.65.0"]


def test_a_new_package_and_another_version_are_installed_and_one_that_cannot_be_had_is_named():
    lines = ["transformers>=5", "iniconfig", "einops==0.8.0", "tqdm>=9999"]
    python = dependencies.environment_for(source_of(NEWEST), lines, print)
    program = "import einops, iniconfig, msgspec; print(einops.__version__)"
    assert subprocess.check_output([python, "-c", program], text=True) == "0.8.0\n"
    assert dependencies.left_out_of(python) == ["tqdm>=9999"]


def test_a_list_that_the_pinned_set_meets_needs_no_network(offline, monkeypatch):
    source = source_of(NEWEST)
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    assert "+" not in dependencies.environment_for(source, ["transformers>=5", "numpy"], print).parent.parent.name
