"""Find the vLLM that a pytest run is about, without importing it."""

import base64
import hashlib
import importlib.metadata
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

_REQUIREMENTS = "requirements/common.txt"


@dataclass(frozen=True)
class Choice:
    engine: str | None
    """As for --vllm. None stands for each input's own release."""
    description: str


def vllm_at_hand(folders: list[Path], scratch: Path) -> Choice | None:
    """The checkout that one of the folders lies in, else the vLLM that this Python would import."""
    for folder in (it for start in folders for it in (start, *start.parents)):
        if (folder / "vllm/__init__.py").is_file() and (folder / "vllm/v1").is_dir():
            return Choice(str(folder), "the checkout that pytest runs in")
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        return None
    package = Path(spec.origin).parent
    installed = next(iter(importlib.metadata.distributions(name="vllm", path=[str(package.parent)])), None)
    if installed is None or (package.parent / _REQUIREMENTS).is_file():
        return Choice(str(package.parent), "the checkout that this Python imports")
    description = f"{installed.version} as installed in {package}"
    if re.fullmatch(r"[\d.]+", installed.version) and _is_unedited(installed):
        return Choice(installed.version, description)
    (scratch / "vllm").symlink_to(package)
    (scratch / _REQUIREMENTS).parent.mkdir()
    (scratch / _REQUIREMENTS).write_text("\n".join(it for it in installed.requires or () if "extra ==" not in it))
    return Choice(str(scratch), description)


def _is_unedited(installed: importlib.metadata.Distribution) -> bool:
    """Whether it came from a package index, and every Python file is as it was installed."""
    sources = [it for it in installed.files or () if it.suffix == ".py"]
    for file in sources:
        if file.hash is None or not Path(file.locate()).is_file():
            return False
        digest = hashlib.new(file.hash.mode, file.read_binary()).digest()
        if base64.urlsafe_b64encode(digest).rstrip(b"=").decode() != file.hash.value:
            return False
    return bool(sources) and installed.read_text("direct_url.json") is None
