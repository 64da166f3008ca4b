"""Turn a scenario's sampling parameters that name tokens into what vLLM's frontend would send to the engine."""

import re
from typing import Any

_WORDS = re.compile(r"w\d+( w\d+)*")


def with_token_ids(params: Any) -> None:
    """TOML has only text for keys, and a bad word is tokenized by the frontend. The stand-in spells token 7 `w7`."""
    if params.logit_bias:
        params.logit_bias = {int(token): float(bias) for token, bias in params.logit_bias.items()}
    for word in params.bad_words or ():
        if not _WORDS.fullmatch(word):
            raise ValueError(f"write a bad word as its tokens, as in 'w900 w901', not as {word!r}")
    if params.bad_words:
        params._bad_words_token_ids = [[int(it[1:]) for it in word.split()] for word in params.bad_words]
