"""Torch in place of the sampling kernels that the interpreter cannot run, or runs too slowly."""

from typing import Any

import torch
from vllm.v1.sample.ops import topk_topp_sampler


def install() -> None:
    # vLLM then takes its own torch path; the Triton one fails under the interpreter.
    topk_topp_sampler.HAS_TRITON = False


def install_for_v1_runner() -> None:
    """The runner names the rows to mask with a tensor, which only xgrammar's GPU kernel takes."""
    import xgrammar

    apply_bitmask = xgrammar.apply_token_bitmask_inplace

    def apply_to_listed_rows(logits: Any, bitmask: Any, indices: Any = None) -> None:
        apply_bitmask(logits, bitmask, indices=indices.tolist() if torch.is_tensor(indices) else indices)

    xgrammar.apply_token_bitmask_inplace = apply_to_listed_rows


def install_for_v2_runner() -> None:
    from vllm.v1.worker.gpu.sample import sampler

    sampler.gumbel_sample = sample


def sample(logits: Any, idx_mapping: Any, temperatures: Any, seeds: Any, positions: Any, **_options: Any) -> Any:
    """Draw a token from each row of logits, which the sampler has already scaled by temperature.

    As in the kernel, the draw depends on the request's seed and position alone, so neither batching nor
    preemption changes a seeded request's text. The random numbers are not the GPU's.
    """
    tokens = logits.argmax(dim=-1)
    for row, request in enumerate(idx_mapping.tolist()):
        if temperatures[request] != 0:
            generator = torch.Generator().manual_seed(hash((int(seeds[request]), int(positions[row]))))
            waits = torch.empty(logits.shape[-1]).exponential_(generator=generator)
            tokens[row] = (logits[row] - waits.log()).argmax()
    return tokens
