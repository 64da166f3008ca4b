"""Workload files: one request a line, with lengths and prefix ids but no tokens."""

import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path

from vllm_trace.traces.errors import InputError
from vllm_trace.traces.text import read_text

TOKENS_A_HASH = 512


@dataclass(frozen=True)
class Arrival:
    time_ms: float
    input_length: int
    output_length: int
    hash_ids: tuple[int, ...]

    def prompt(self, tokens: range, limit: int) -> list[int]:
        """Equal ids give equal tokens, so the workload's shared prefixes are shared in the engine too."""
        length = min(self.input_length, limit)
        chunks = (random.Random(hash_id).choices(tokens, k=TOKENS_A_HASH) for hash_id in self.hash_ids)
        return list(itertools.islice(itertools.chain.from_iterable(chunks), length))


def read_workload(path: Path, limit: int | None) -> tuple[Arrival, ...]:
    lines = [(n, line) for n, line in enumerate(read_text(path, "workload").split("\n"), 1) if line.strip()]
    if limit is not None and limit > len(lines):
        raise InputError(f"{path} has {len(lines)} requests, not {limit}. Lower `requests`.")
    return tuple(_arrival(line, f"{path}, line {number}") for number, line in lines[:limit])


def _arrival(line: str, place: str) -> Arrival:
    try:
        row = json.loads(line)
        hash_ids = tuple(int(hash_id) for hash_id in row["hash_ids"])
        arrival = Arrival(float(row["timestamp"]), int(row["input_length"]), int(row["output_length"]), hash_ids)
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise InputError(
            f"{place}: expected a JSON object with timestamp, input_length, output_length and hash_ids."
        ) from error
    if not 0 < arrival.input_length <= TOKENS_A_HASH * len(hash_ids) or not 0 <= arrival.time_ms < 1e15:
        raise InputError(
            f"{place}: needs a timestamp from 0 on, a positive input_length, "
            f"and one hash id for each {TOKENS_A_HASH} prompt tokens."
        )
    return arrival
