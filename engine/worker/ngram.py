"""The V1 runner's n-gram drafter on the GPU. Its bookkeeping runs, and only its search is a stand-in."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.config import get_current_vllm_config

from vllm_trace.engine.standins.link import nothing, ours, replaced


class _Search(torch.nn.Module):
    def __init__(self, propose: Callable[[None], list[list[int]]], width: int) -> None:
        super().__init__()
        self._propose, self._width = propose, width

    @ours
    def forward(self, num_tokens: Any, token_ids: Any, is_wanted: Any) -> tuple[Any, Any]:
        """Each row's drafts, padded with -1, and how many they are."""
        rows = zip(self._propose(None), is_wanted.tolist(), strict=True)
        drafts = [[max(token, 0) for token in own[: self._width * wanted]] for own, wanted in rows]
        padded = [it + [-1] * (self._width - len(it)) for it in drafts]
        return torch.tensor(padded, dtype=torch.int32), torch.tensor(list(map(len, drafts)), dtype=torch.int32)


@contextlib.contextmanager
def with_a_stand_in_search(propose: Callable[[None], list[list[int]]]) -> Iterator[None]:
    """For as long as the drafter is built."""
    from vllm.v1.spec_decode import ngram_proposer_gpu as module

    def search(vllm_config: Any, **unused: Any) -> _Search:
        return _Search(propose, vllm_config.speculative_config.num_speculative_tokens)

    # Its own config is for compiling the search.
    own_config = replaced(module, "VllmConfig", lambda **sections: get_current_vllm_config())
    with (
        own_config,
        replaced(module, "NgramGPUKernel", search),
        replaced(module.NgramProposerGPU, "_dummy_run", nothing),
    ):
        yield
