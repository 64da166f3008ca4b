"""Write the lines of a scenario's script as text, for the tours."""

import json
from typing import Any


def ask(name: str, prompt: str, tokens: int = 1, more: str = "") -> str:
    return f'{{do="submit", id="{name}", prompt="{prompt}", max_tokens={tokens}{more and ", "}{more}}},'


def do(verb: str, **keys: Any) -> str:
    return "{" + ", ".join(f"{key}={json.dumps(it)}" for key, it in {"do": verb, **keys}.items()) + "},"


def steps(times: int) -> str:
    return do("step", times=times)


DRAIN = do("drain")
