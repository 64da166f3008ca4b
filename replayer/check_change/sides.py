"""Decide which two versions of vLLM `trace check` compares, and what the one changes of the other."""

from dataclasses import dataclass
from pathlib import Path

from vllm_trace.engine.provision import checkouts, git
from vllm_trace.engine.provision.names import Checkout, EngineName, parse_engine
from vllm_trace.engine.provision.patch import Patched, text_in
from vllm_trace.replayer.compare.inputs import Options
from vllm_trace.replayer.pool.engines import Engine, Engines
from vllm_trace.traces.errors import InputError


@dataclass(frozen=True)
class Sides:
    changed: Engine
    base: Engine


def names_of(vllm: str | None, base: str | None, *, has_patches: bool) -> tuple[EngineName, EngineName]:
    """The changed code, before its patches, and the base. In a checkout, `base` may be a bare revision."""
    here = git.top_folder(Path.cwd()) or Path.cwd()
    if not vllm and (here / "vllm/__init__.py").is_file():
        vllm = str(here)
    if not vllm and not has_patches:
        raise InputError("there is no change to check. Run this in a vLLM checkout, or give --vllm or --patch.")
    changed = parse_engine(vllm or base or "latest")
    if base:
        if isinstance(changed, Checkout) and (revision := git.find_commit(changed.path, base)):
            return changed, Checkout(changed.path, revision)
        return changed, parse_engine(base)
    if has_patches:
        return changed, changed
    if isinstance(changed, str):
        raise InputError(f"vLLM {changed} is a release, and nothing changes it. Give --patch or --base.")
    commit = git.merge_base(changed.path, changed.commit) if git.is_repository(changed.path) else None
    if commit is None:
        raise InputError(
            f"git finds no commit that {changed.path} shares with a branch `main`. Fetch that branch with its history, "
            "or name the unchanged code with --base."
        )
    return changed, Checkout(changed.path, commit)


def open_sides(engines: Engines, changed_name: EngineName, base_name: EngineName, options: Options) -> Sides:
    """No process is started. Raises `CannotJudge` if a patch doesn't apply, or leaves a syntax error."""
    changed, base = engines.get(changed_name, options.patches, options.code), engines.get(base_name, (), options.code)
    source, unchanged = base.installed.source, Patched()
    if changed_name != base_name:
        unchanged = checkouts.as_in_the_base(base_name, source, changed_name, changed.installed.source)
    if changed.patched is not None:
        unchanged.texts |= {file: text_in(source, file) for file in changed.patched.texts}
        unchanged.compiled += changed.patched.compiled
    return Sides(changed.changed_from(unchanged), base)
