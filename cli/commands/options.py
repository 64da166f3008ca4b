"""The click options that several subcommands share."""

import click

patches = click.option(
    "--patch", "patches", multiple=True, metavar="FILE", help="A unified diff against vLLM. Repeatable."
)
worker = click.option(
    "--worker/--no-worker", default=None, help="Replay the model runner too, or not. [default: if it can be]"
)
stream = click.option(
    "--stream", metavar="N", help="Which engine, if the trace holds several. [default: one that crashed]"
)
code = click.option("--code", multiple=True, metavar="FILE", help="Python that you trust, such as a custom scheduler.")
jobs = click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Engines at once. [default: one a core]")
ray = click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT, or auto.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
one_engine = click.option(
    "--vllm", metavar="ENGINE", help="A release, a checkout or a revision of one. [default: the input's own]"
)
seed = click.option(
    "--seed", type=click.IntRange(0), metavar="N", help="The same seed gives the same search. [default: a new one]"
)
tokenizer = click.option(
    "--tokenizer",
    metavar="NAME",
    help="For text: a folder, a tokenizer.json or an id on the Hub. [default: the model's, if this machine has it]",
)
