"""`trace engines`: manage the cache of vLLM releases that replays run on, and test whether a release is supported."""

import shutil
import sys

import click

from vllm_trace.cli.commands import options
from vllm_trace.cli.reports import output
from vllm_trace.traces.errors import InputError
from vllm_trace.tui.text import count


@click.group(invoke_without_command=True)
@options.as_json
@click.pass_context
def engines(context: click.Context, as_json: bool) -> None:
    """List, fetch, verify and remove cached engines. VLLMTRACE_CACHE moves the cache."""
    if context.invoked_subcommand is None:
        context.invoke(list_engines, as_json=as_json)


@engines.command("list")
@options.as_json
def list_engines(as_json: bool) -> None:
    """List the cached releases, and what they share."""
    from vllm_trace.engine.provision import cache, dependencies, releases

    cached, shared = releases.cached(), dependencies.cached()
    sizes = {entry: cache.size(entry) for entry in (*cached, *shared)}
    if as_json:
        listing = {
            "engines": [{"vllm": it.name, "path": str(it), "bytes": sizes[it]} for it in cached],
            "shared": [{"name": it.name, "path": str(it), "bytes": sizes[it]} for it in shared],
        }
        output.print_json({"cache": str(cache.root()), **listing})
        return
    output.line(f"{count(len(cached), 'engine')} in {cache.root()}")
    output.table(("vLLM" if it in cached else "shared", it.name, f"{size / 1e6:,.0f} MB") for it, size in sizes.items())
    output.next_command(*(["examples"] if cached else ["engines", "fetch", releases.TESTED[-1]]))


@engines.command()
@click.argument("names", metavar="RELEASE...", nargs=-1, required=True)
def fetch(names: tuple[str, ...]) -> None:
    """Fetch releases, or ranges such as 0.30.0..latest, so that they replay offline later."""
    from vllm_trace.engine.provision.names import parse_releases
    from vllm_trace.engine.provision.releases import provision

    for version in [it for name in names for it in parse_releases(name)]:
        with output.progress() as progress:
            provision(version, progress)
        output.line(f"vLLM {version} is ready.")
    output.next_command("replay", "INPUT", "--vllm", version)


@engines.command()
@click.argument("engine", metavar="ENGINE")
@options.as_json
def verify(engine: str, as_json: bool) -> int:
    """Test whether recording and replaying work on a release, a checkout or a revision, and name what has moved.

    \b
      trace engines verify latest
      trace engines verify ~/vllm

    Exit codes: 0 every part works, 2 bad usage, 125 a part doesn't.
    """
    from vllm_trace.engine.provision.names import parse_engine, spelling_of
    from vllm_trace.replayer.verify import selftest

    name = parse_engine(engine)
    with output.progress() as progress:
        done = selftest.verify(
            name, spelling_of(name), [sys.executable, "-Pm", "vllm_trace.cli.main", "record"], progress
        )
    if as_json:
        output.print_json(done.to_json())
        return done.exit_code
    working = sum(problem is None for problem in done.parts.values())
    word = ("WORKS", "bold green") if done.exit_code == 0 else ("BROKEN", "bold red")
    output.line(word, f"  {working} of {len(done.parts)} parts work on vLLM {done.vllm} ({done.seconds:.0f} s).")
    for part, problem in done.parts.items():
        output.line(f"  {part:<12}", ("works", "green") if problem is None else (problem, "yellow"))
    output.line("Seams that have moved:" if done.seams else "No seam has moved.")
    for seam in done.seams:
        output.line(f"  {seam.name}: {seam.problem}")
    if done.exit_code == 0:
        output.next_command("replay", "INPUT", "--vllm", engine)
    return done.exit_code


@engines.command()
@click.argument("names", metavar="RELEASE...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Remove every release, and what they share.")
def remove(names: tuple[str, ...], everything: bool) -> None:
    """Remove releases from the cache. What they share goes with the last of them."""
    from vllm_trace.engine.process.warm import end_residents
    from vllm_trace.engine.provision import cache, dependencies, releases

    if bool(names) == everything:
        raise click.UsageError("Name the releases to remove, or pass --all.")
    cached = {entry.name: entry for entry in releases.cached()}
    versions = list(cached) if everything else [releases.parse_release(name) for name in names]
    for version in versions:
        if version not in cached:
            raise InputError(f"vLLM {version} is not in the cache. `trace engines` lists what is.")
    end_residents()
    for version in versions:
        cache.remove(cached[version])
        output.line(f"Removed vLLM {version}.")
    if not releases.cached():
        for entry in dependencies.cached():
            cache.remove(entry)
        for derived in (cache.BASELINES, cache.JOURNALS, cache.OWN_CODE):
            shutil.rmtree(cache.root() / derived, ignore_errors=True)
    output.next_command("engines")
