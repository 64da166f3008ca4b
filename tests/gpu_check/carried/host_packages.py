"""The packages that the bundle takes from the machine: torch, Triton, and what those require.

A run sees no other package of the machine's. vLLM and transformers import whatever they find, such as torchvision or
FlashInfer, and would take other paths than those that were tried when the bundle was built.
"""

import importlib.metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOTS = ("torch", "triton")


def host_distributions(path):
    """By name, those that are installed in these folders."""
    installed = {}
    for distribution in importlib.metadata.distributions(path=list(map(str, path))):
        installed.setdefault(canonicalize_name(distribution.name or ""), distribution)
    seen = set()
    wanted = [(name, "") for name in ROOTS]
    while wanted:
        name, extra = wanted.pop()
        if (name, extra) in seen or name not in installed:
            continue
        seen.add((name, extra))
        for requirement in map(Requirement, installed[name].requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                wanted += [(canonicalize_name(requirement.name), it) for it in ("", *requirement.extras)]
    return {name: installed[name] for name, _ in seen}


def link_into(folder, distributions):
    folder.mkdir()
    for distribution in distributions:
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            if not (folder / top).is_symlink():
                (folder / top).symlink_to(distribution.locate_file(top))
