"""Recognise credentials in vLLM's configs and requests, so that they never reach a trace."""

import hashlib
import os
import re
from functools import lru_cache

HIDDEN = "<secret>"

PUBLIC, FREE_FORM, CREDENTIAL = range(3)
"""How much of a value is hidden: nothing, its strings, or its numbers too."""

# `token` must not match vLLM's many fields about model tokens, such as `stop_token_ids` or `max_tokens`.
_CREDENTIAL_NAME = re.compile(
    r"secret|passw|passphrase|credential|authoriz|cookie|signature|(api|access|private|account|ssl|auth)[-_]?key"
    r"|(^|_)((?<!_and_)key|auth|pwd|pass|pin)$|^(token|keys)$|(?-i:_TOKEN$)"
    r"|(hf|hub|auth|api|access|session|bearer|refresh|vllm\w*)[-_]token$|env_vars$|headers$",
    re.IGNORECASE,
)
# Tables for connectors, loaders, plugins and Ray, where any string may be a credential and numbers are sizes.
_FREE_FORM_NAME = re.compile(r"extra_config$|^additional_config$|runtime_env$", re.IGNORECASE)
_URL_USER = re.compile(r"(?<=://)[^/\s@]+@")
_URL_QUERY = re.compile(r"(://[^\s?]+\?)[^\s'\"]+")
_DISGUISED = "vllm-trace-salt-"
_SALT_KEY = os.urandom(16)


@lru_cache(maxsize=4096)
def secrecy(name: str) -> int:
    """How much to hide of a value with this name: PUBLIC, FREE_FORM or CREDENTIAL."""
    if _CREDENTIAL_NAME.search(name):
        return CREDENTIAL
    return FREE_FORM if _FREE_FORM_NAME.search(name) else PUBLIC


def is_secret(name: str) -> bool:
    return secrecy(name) != PUBLIC


@lru_cache(maxsize=512)
def excluded_fields(cls: type) -> frozenset[str]:
    """The fields that vLLM keeps out of its own dumps of a config, whatever they are called."""
    fields = getattr(cls, "__pydantic_fields__", None) or {}
    return frozenset(name for name, field in fields.items() if getattr(field, "exclude", None))


def scrub(text: str) -> str:
    """Hide the credentials in URLs, and make the text valid UTF-8."""
    if "://" in text:
        text = _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(f"{HIDDEN}@", text))
    return text if text.isascii() else text.encode(errors="replace").decode()


def disguise(salt: str) -> str:
    """A keyed hash of a cache salt, since only equality matters to the engine. The key is never written."""
    if salt.startswith(_DISGUISED):
        return salt
    return _DISGUISED + hashlib.blake2s(salt.encode(errors="replace"), key=_SALT_KEY, digest_size=12).hexdigest()
