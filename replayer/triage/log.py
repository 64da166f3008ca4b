"""Read what a vLLM log says of its server. A log is data: it is only searched with patterns, and never evaluated."""

import re
from dataclasses import dataclass
from typing import Any

from vllm_trace.replayer.triage.lines import lines_of
from vllm_trace.replayer.triage.tracebacks import Traceback, first_of_the_engine, tracebacks_in

_NUMBER = r"v?(\d{1,3}\.\d{1,3}\.\d{1,3}[\w.+]{0,40})"
_VERSIONS = (
    rf"LLM engine \({_NUMBER}\)",
    rf"(?i)vLLM (?:API )?server version {_NUMBER}",
    rf"█\s{{1,9}}version {_NUMBER}",
    rf"(?i)\bvllm[ _*`]{{0,3}}version[\s:*`=|]{{0,40}}{_NUMBER}",
    rf"(?i)(?:^|[\s/`])vllm(?:-openai)?[\s:*`=|]{{1,40}}{_NUMBER}",
)
"""The surest first."""
_ALL_ARGUMENTS = re.compile(r"non-default args|vllm serve |entrypoints\.openai\.api_server ")
_SOME_ARGUMENTS = re.compile(r"with config: |^\s*(?:- )?\W?--[a-z]|Asynchronous scheduling is")
_SWITCHES = (
    "async_scheduling",
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "enable_lora",
    "enable_prompt_embeds",
)
_NUMBERS = (
    *("pipeline_parallel_size", "num_speculative_tokens", "max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("block_size", "kv_offloading_size"),
)
_WORDS = (
    "scheduling_policy",
    "kv_connector",
    "method",
    "mamba_cache_mode",
    "speculative_config",
    "kv_offloading_backend",
)
_ALIASES = {
    "num_spec_tokens": "num_speculative_tokens",
    "max_seq_len": "max_model_len",
    "-pp ": "--pipeline-parallel-size ",
    "Asynchronous scheduling is enabled": "async_scheduling=True",
    "Asynchronous scheduling is disabled": "async_scheduling=False",
}
_BATCH = {
    "drafts": r"scheduled_spec_decode_tokens=\{[^}]",
    "images": r"scheduled_encoder_inputs=\{[^}]",
    "preempted requests": r"(?:preempted|resumed)_req_ids=[\[{][^\]}]",
    "finished requests": r"finished_req_ids=[\[{][^\]}]",
    "structured output": r"(?i)has_structured_output_requests=true",
    "a KV connector": r"kv_connector_metadata=(?!null|None)",
    "blocks to zero": r"new_block_ids_to_zero=\[\d",
    "LoRA": r"lora_request=(?!null|None)",
}
_VALUE = r"""[\\"']*[:= ]? ?[\\"']*(?P<value>\w*)"""
_MOST_CONFIG = 1_000_000


@dataclass(frozen=True)
class Log:
    version: str | None
    settings: dict[str, Any]
    """By vLLM's names. A drafter's are `method` and `num_speculative_tokens`."""
    has_all_arguments: bool
    """Then what `settings` lacks is at its default."""
    batch: tuple[str, ...]
    """What the dumped SchedulerOutput holds, if there is one."""
    traceback: Traceback | None


def read_log(text: str) -> Log:
    lines = list(lines_of(text))
    about = "\n".join(it.text[:1000] for it in lines if "llm" in it.text[:1000].lower() or "█" in it.text)
    version = next(
        (found[1].rstrip(".") for it in _VERSIONS if (found := re.search(it, about, re.MULTILINE | re.ASCII))), None
    )
    config = "\n".join(it.text for it in lines if _ALL_ARGUMENTS.search(it.text) or _SOME_ARGUMENTS.search(it.text))
    dump = next((it.text for it in lines if "SchedulerOutput(" in it.text), "")
    batch = tuple(name for name, pattern in _BATCH.items() if re.search(pattern, dump))
    has_all, crash = bool(_ALL_ARGUMENTS.search(config)), first_of_the_engine(tracebacks_in(lines))
    return Log(version, _settings(config[-_MOST_CONFIG:]), has_all, batch, crash)


def _settings(config: str) -> dict[str, Any]:
    """As `key=value`, `'key': value` or `--key value`. The last mention is the engine's own, after its defaults."""
    for alias, name in _ALIASES.items():
        config = config.replace(alias, name)
    settings: dict[str, Any] = {}
    for name in (*_SWITCHES, *_NUMBERS, *_WORDS):
        key = r"(?<![\w-])(?P<flag>--(?P<no>no-)?)?" + name.replace("_", "[_-]") + r"(?![\w-])"
        for found in re.finditer(key + _VALUE, config):
            value = found["value"]
            if name in _SWITCHES and (found["flag"] or value.lower() in ("true", "false")):
                settings[name] = not found["no"] and value.lower() != "false"
            elif name in _NUMBERS and value.isascii() and value.isdigit() and len(value) < 12:
                settings[name] = int(value)
            elif name in _WORDS and value and not (name == "kv_connector" and settings.get(name) == "MultiConnector"):
                settings[name] = None if value in ("None", "null") else value[:80]
    if settings.pop("speculative_config", True) is None:
        settings["num_speculative_tokens"] = 0
    return settings
