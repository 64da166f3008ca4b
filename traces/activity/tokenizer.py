"""Turn a trace's tokens into text. Only a `tokenizer.json` is read, which is data, so no model's code ever runs."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from vllm_trace.traces.errors import InputError
from vllm_trace.traces.events import vocab_size_of
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.limits import Damaged, read_file
from vllm_trace.traces.summary import dig

_FILE = "tokenizer.json"
NEEDED = "Name its folder, its tokenizer.json or its id on the Hugging Face Hub with --tokenizer."


class Tokenizer:
    def __init__(self, file: Path) -> None:
        import tokenizers

        try:
            own = tokenizers.Tokenizer.from_str(read_file(file).decode("utf-8-sig"))
            self._own: Any = own.compile() if hasattr(own, "compile") else own  # from tokenizers 1.0 on
        except Exception as error:  # the library raises no other type
            why = f"it {error}" if isinstance(error, Damaged) else getattr(error, "strerror", None) or error
            raise InputError(f"{file} can't be read as a tokenizer: {why}. {NEEDED}") from error
        self.file = file
        self.size = int(self._own.get_vocab_size())

    def text(self, tokens: Sequence[int], *, skips_special: bool = False) -> str:
        """Ids that it lacks, such as a broken engine's -1, are left out."""
        return str(self._own.decode([it for it in tokens if 0 <= it < self.size], skip_special_tokens=skips_special))

    def piece(self, tokens: Sequence[int], *, skips_special: bool = False) -> str:
        """What they add to a text. Alone, the first may lose its leading space."""
        before, length = self._lead
        return self.text([*before, *tokens], skips_special=skips_special)[length:]

    def pieces(self) -> list[str]:
        """The `piece` of each token of the vocabulary."""
        (before, length), decode = self._lead, self._own.decode
        return [decode([*before, it], skip_special_tokens=False)[length:] for it in range(self.size)]

    @cached_property
    def _lead(self) -> tuple[list[int], int]:
        """The tokens of a short text, and its length."""
        tokens = list(self._own.encode("a", add_special_tokens=False).ids)
        return tokens, len(self.text(tokens))


def tokenizer_for(trace: Trace, name: str | None = None) -> Tokenizer | None:
    """The one that is named, or else the recorded model's if this machine has it. Only a named one is downloaded."""
    if trace.header.get("redacted"):
        if name is not None:
            raise InputError(f"{trace.path} is redacted, so its tokens stand for no text. Drop --tokenizer.")
        return None
    if name is not None:
        file = _at_hand(name) or _downloaded(name)
        return _fitting(Tokenizer(file), trace, name)
    model = dig(trace.header, "config", "fields", "model_config", "fields")
    recorded, revision = dig(model, "tokenizer"), dig(model, "tokenizer_revision")
    try:
        own = None if "title" in trace.header else _at_hand(recorded, revision if isinstance(revision, str) else None)
        return None if own is None else _fitting(Tokenizer(own), trace, recorded)
    except InputError:
        return None


def _at_hand(name: Any, revision: str | None = None) -> Path | None:
    try:
        if (path := Path(name).expanduser()).exists():
            return path / _FILE if path.is_dir() else path
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(name, _FILE, revision=revision)
    except (OSError, ValueError, TypeError, RuntimeError):
        return None
    return Path(found) if isinstance(found, str) else None


def _downloaded(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, _FILE))
    except Exception as error:
        why = f"{type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}"
        raise InputError(f"{name} is no file or folder here, and the Hub gives no {_FILE} for it ({why}).") from error


def _fitting(tokenizer: Tokenizer, trace: Trace, name: str) -> Tokenizer:
    """Models pad their vocabulary a little, and some tokenizers add a few tokens to it."""
    try:
        size = vocab_size_of(trace.header)
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
        raise InputError(f"{trace.path} does not say how large its model's vocabulary is. Drop --tokenizer.") from None
    if abs(tokenizer.size - size) > size / 16 + 16:
        raise InputError(f"{name} has {tokenizer.size:,} tokens, and the recorded model {size:,}. Name that model's.")
    return tokenizer
