"""Refuse a scenario that asks for more work or memory than the limits allow. docs/scenarios.md lists them."""

from collections.abc import Iterator

from vllm_trace.traces import limits
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.scenario import schema as s


def too_many(place: str, subject: str, count: int, what: str, limit: int) -> InputError:
    return InputError(f"{place}: {subject} {count:,} {what}, past the limit of {limit:,}. Lower that.")


def check_sizes(scenario: s.Scenario) -> None:
    name, longest = scenario.name, scenario.setting("max_model_len")
    for key, width in (("max_model_len", longest), ("vocab_size", scenario.model.vocab_size)):
        for seqs in (scenario.setting("max_num_seqs"), scenario.prefiller.get("max_num_seqs")):
            if isinstance(seqs, int) and seqs * width > limits.BATCH_TOKENS:
                raise too_many(name, f"max_num_seqs times {key} is", seqs * width, "tokens", limits.BATCH_TOKENS)
    arrivals = [it for line in scenario.script if isinstance(line, s.Load) for it in line.arrivals]
    prompts = [min(it.input_length, longest - 1) for it in arrivals]
    if sum(prompts) > limits.WORKLOAD_TOKENS:
        raise too_many(name, "its workloads have", sum(prompts), "prompt tokens", limits.WORKLOAD_TOKENS)
    outputs = list(_certain_outputs(scenario))
    outputs += [(name, min(it.output_length, longest - prompt)) for it, prompt in zip(arrivals, prompts, strict=True)]
    for place, length in outputs:
        if length > limits.OUTPUT_TOKENS:
            raise too_many(place, "a request would generate", length, "tokens", limits.OUTPUT_TOKENS)
    total = sum(max(length, 0) for _, length in outputs)
    if total > limits.SCENARIO_OUTPUT_TOKENS:
        raise too_many(name, "its requests would generate", total, "tokens", limits.SCENARIO_OUTPUT_TOKENS)


def _certain_outputs(scenario: s.Scenario) -> Iterator[tuple[str, int]]:
    """The place and the length of each answer that nothing in the script can end early."""
    aborted = {it.id for it in scenario.actions() if isinstance(it, s.Cancel)}
    stopping = {it.id for it in scenario.sends() if _may_stop(it)}
    for send in scenario.sends():
        if send.do != "close" and send.id not in aborted and send.id not in stopping:
            most = (send.sampling or {}).get("max_tokens", send.max_tokens)
            if isinstance(most, int):
                yield send.place, min(most, scenario.setting("max_model_len") - len(send.prompt))


def _may_stop(send: s.Send) -> bool:
    sampling = send.sampling or {}
    says_a_stop = s.EOS_TOKEN_ID in send.says or (bool(send.says) and "stop_token_ids" in sampling)
    return send.pooling or says_a_stop or "structured_outputs" in sampling
