"""Read a vLLM's requirements: which packages it needs without a GPU, and which of those a list of pins lacks."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

NEVER_INSTALLED = ("torch", "triton", "opencv-python-headless", "ray", "ninja")
"""torch and Triton are shared by all engines. The others decode video, run clusters and compile kernels."""


def needed(lines: Sequence[str], python: str) -> list[Requirement]:
    """Select from a wheel's `Requires-Dist` or a checkout's requirements/common.txt, for that version of Python.

    A wheel lists the common requirements first. torch and all that follows it come from requirements/cuda.txt, and are
    kernels and drivers. A requirement that names a URL is left out, since installing it would run its build.
    """
    common = itertools.takewhile(lambda it: it.name != "torch", parsed(lines))
    applying = (it for it in common if it.marker is None or it.marker.evaluate({"extra": "", "python_version": python}))
    return [it for it in applying if it.name not in NEVER_INSTALLED and not it.url]


def versions_in(pins: str, python: str) -> dict[str, str]:
    """Each package's version, from lines such as `numpy==2.3.5 ; python_version < '3.13'`."""
    environment = {"python_version": python, "python_full_version": f"{python}.0"}
    applying = (it for it in parsed(pins.splitlines()) if it.marker is None or it.marker.evaluate(environment))
    return {it.name: next(iter(it.specifier)).version for it in applying}


def unmet(wanted: Iterable[Requirement], versions: Mapping[str, str]) -> list[Requirement]:
    return [it for it in wanted if it.name not in versions or not it.specifier.contains(versions[it.name], True)]


def parsed(lines: Iterable[str]) -> list[Requirement]:
    found = []
    for line in lines:
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(line.partition("#")[0].strip())
            requirement.name = canonicalize_name(requirement.name)
            found.append(requirement)
    return found
