"""Keep credentials out of traces."""

from __future__ import annotations

import hashlib
import os
import re
from functools import lru_cache

HIDDEN = "<secret>"

# `token` must not match vLLM's many fields about model tokens, such as `stop_token_ids` or `max_tokens`.
_SECRET_NAME = re.compile(
    r"secret|passw|credential|authoriz|cookie|signature|(api|access|private|account|ssl|auth)[-_]?key"
    r"|(^|_)(key|auth|pwd)$|^token$|(hf|hub|auth|api|access|session|bearer|refresh|vllm\w*)[-_]token$"
    # Free-form tables for connectors, loaders and plugins, where any string may be a credential.
    r"|extra_config$|^additional_config$|headers$",
    re.IGNORECASE,
)
_URL_USER = re.compile(r"(?<=://)[^/\s@]+@")
_URL_QUERY = re.compile(r"(://[^\s?]+\?)[^\s'\"]+")
_DISGUISED = "vllm-trace-salt-"
_SALT_KEY = os.urandom(16)


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Whether every string under this name is to be hidden."""
    return _SECRET_NAME.search(name) is not None


def scrub(text: str) -> str:
    """Hide the credentials in URLs, and make the text valid UTF-8."""
    if "://" in text:
        text = _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(f"{HIDDEN}@", text))
    return text if text.isascii() else text.encode(errors="replace").decode()


def disguise(salt: str) -> str:
    """Only equality of cache salts matters to the engine. The key is never written."""
    if salt.startswith(_DISGUISED):
        return salt
    return _DISGUISED + hashlib.blake2s(salt.encode(errors="replace"), key=_SALT_KEY, digest_size=12).hexdigest()
