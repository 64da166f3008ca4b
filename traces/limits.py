"""Limits on the resources that an untrusted trace or scenario may use. docs/format.md lists them."""

import contextlib
import os
import stat
import zipfile
from pathlib import Path
from typing import Any

FILE_BYTES = 256 * 2**20
TEXT_BYTES = 64 * 2**20
UNPACKED_BYTES = 2 * 2**30
ZIP_RATIO = 200
NESTING = 100
PROMPT_TOKENS = 10_000_000
SCENARIO_TOKENS = 50_000_000
SCENARIO_REQUESTS = 1_000_000
WORKLOAD_HASHES = 20_000_000
WORKLOAD_TOKENS = 1_000_000_000
OUTPUT_TOKENS = 10_000_000
SCENARIO_OUTPUT_TOKENS = 200_000_000
EMPTY_TURNS = 1_000_000
BATCH_TOKENS = 2**34
"""max_num_seqs times max_model_len, or times the vocabulary: the model runner has tables of those sizes."""
WHOLE_NUMBER = 2**63 - 1
STEP_SECONDS = "VLLMTRACE_STEP_SECONDS"
SETTINGS = {
    **dict.fromkeys(["num_blocks", "num_gpu_blocks", "num_gpu_blocks_override", "vocab_size"], 20_000_000),
    **dict.fromkeys(["max_model_len", "max_num_batched_tokens", "block_size"], 100_000_000),
    "max_num_seqs": 1_000_000,
    **dict.fromkeys(["num_speculative_tokens", "batch_queue_size", "pipeline_parallel_size"], 1024),
    **dict.fromkeys(["tensor_parallel_size", "world_size"], 65_536),
}
"""The limits of the settings by which vLLM or a stand-in allocates memory."""


class Damaged(Exception):
    """A file ends early, fails its checksum, holds something else than it should, or is past a limit."""


def step_seconds() -> float:
    """How long vLLM may take over one step."""
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(STEP_SECONDS, ""))) < 1e6:
            return seconds
    return 30.0


def read_file(path: Path | zipfile.Path, most: int = -1) -> bytes:
    """A regular file's contents within the size limit, or with `most` only its beginning."""
    expected = FILE_BYTES
    if isinstance(path, Path):
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            raise Damaged("is no regular file")
        expected = min(status.st_size, FILE_BYTES)  # `read` allocates all that it is asked for
    with path.open("rb") as file:
        data: bytes = file.read(expected + 1 if most < 0 else most)
        if most < 0 and len(data) > expected:
            data += file.read(FILE_BYTES + 1 - len(data))
    if len(data) > FILE_BYTES:
        raise Damaged(f"is larger than the limit of {FILE_BYTES >> 20} MiB")
    return data


def is_too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(NESTING):
        inside = (item for it in level for item in (it.values() if type(it) is dict else it))
        if not (level := [item for item in inside if type(item) in (dict, list)]):
            return False
    return True


def excessive_setting(data: Any) -> str | None:
    """Describe a setting that is past its limit, anywhere in a config."""
    for name, value in data.items() if isinstance(data, dict) else enumerate(data if isinstance(data, list) else ()):
        if name in SETTINGS and isinstance(value, int) and value > SETTINGS[name]:
            return f"{name} is {value:,}, past the limit of {SETTINGS[name]:,}"
        if name not in ("hf_config", "hf_text_config") and (found := excessive_setting(value)):
            return found
    return None
