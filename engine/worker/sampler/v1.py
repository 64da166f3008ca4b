"""Follow the V1 runner's Sampler and RejectionSampler (vllm.v1.sample), which are written in torch."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import SamplerOutput
from vllm.v1.sample import rejection_sampler, sampler
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.structured_output import utils as grammar_utils

from vllm_trace.engine.scores import Draw
from vllm_trace.engine.standins.link import ours
from vllm_trace.engine.worker.kernels.sampler_arrays import apply_mask
from vllm_trace.engine.worker.sampler.base import FollowedSampler, scores_of, signature, split

_GREEDY, _RANDOM = 0, 1


class V1Sampler(FollowedSampler):
    _drafts: list[list[int]] | None

    def install(self, runner: Any) -> None:
        real = runner.sampler
        runner.sampler = _Entry(real, functools.partial(self._sample, real))
        if (verifier := getattr(runner, "rejection_sampler", None)) is not None:
            runner.rejection_sampler = _Entry(verifier, functools.partial(self._verify, verifier))
            self.lacks = frozenset({"min_p", "logit_bias"})
        runner._get_prompt_logprobs_dict = self.scoring_prompts(runner._get_prompt_logprobs_dict)
        masks = dict.fromkeys(["apply_token_bitmask_inplace", "apply_token_bitmask_inplace_cpu"], self._mask)
        self.seams = [(grammar_utils, "xgr", SimpleNamespace(**masks))]
        self.attempt(lambda: self._find_seams(real), lambda: None)

    @ours
    def _find_seams(self, real: Any) -> None:
        self._rejection = signature(rejection_sampler.rejection_sample)
        real.sample = functools.partial(self._choose, real.sample)
        real.greedy_sample = self._greedy
        seams = [
            (topk_topp_sampler, "apply_top_k_top_p", self._filter),
            (topk_topp_sampler, "random_sample", self._random),
            (rejection_sampler, "apply_top_k_top_p", self.note_filters),
            (rejection_sampler, "rejection_sample", self._reject),
            # The same function, but not compiled.
            (sampler, "batched_count_greater_than", sampler.batched_count_greater_than.__wrapped__),
        ]
        self.seams += [(owner, name, stand_in) for owner, name, stand_in in seams if getattr(owner, name)]

    def _sample(self, real: Any, logits: Any, sampling_metadata: Any) -> Any:
        self._counts, self._drafts = [1] * len(logits), None
        return self._run(lambda: real(logits=logits, sampling_metadata=sampling_metadata))

    def _verify(self, real: Any, metadata: Any, draft_probs: Any, logits: Any, sampling_metadata: Any) -> Any:
        self._counts = [drafts + 1 for drafts in metadata.num_draft_tokens]
        self._drafts = split(metadata.draft_token_ids.tolist(), metadata.num_draft_tokens) if self.is_on else None
        return self._run(lambda: real(metadata, draft_probs, logits, sampling_metadata))

    def _run(self, real: Callable[[], Any]) -> Any:
        def only_the_choice() -> Any:
            return SamplerOutput(self._tokens(), None)

        return self.attempt(real, only_the_choice) if self.is_on else only_the_choice()

    def _tokens(self) -> Any:
        return self._worker.choose(self._counts, max(self._counts), torch.int32, self._drafts)[0]

    def _choose(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        """`Sampler.sample` takes each row from one of two samplers. Here each answers with its own number."""
        self._by_greed: list[Draw] = []
        self._by_chance: list[Draw] = []
        chosen, processed = real(*args, **kwargs)
        return self._chosen(chosen.tolist()), processed

    @ours
    def _chosen(self, samplers: list[int]) -> Any:
        self._last = [(self._by_chance if it == _RANDOM else self._by_greed)[row] for row, it in enumerate(samplers)]
        self.note_draws(self._last, [1] * len(samplers))
        tokens = self._tokens()
        return tokens[torch.arange(len(tokens)), torch.tensor(self._counts) - 1].clamp(min=0)

    @ours
    def _greedy(self, logits: Any) -> Any:
        self._by_greed = [Draw(it, True, None, None, None, None) for it in scores_of(logits)]
        return torch.full((len(logits),), _GREEDY)

    def _filter(self, logits: Any, *args: Any, **kwargs: Any) -> Any:
        self._filtered = self.note_filters(logits, *args, **kwargs)
        return logits

    @ours
    def _random(self, probs: Any, generators: dict[int, Any], *args: Any, **kwargs: Any) -> Any:
        rows = range(len(probs))
        self._by_chance = self.draws(self._filtered, [False] * len(rows), [_seed(generators, it) for it in rows])
        return torch.full((len(rows),), _RANDOM)

    @ours
    def _reject(self, *args: Any, **kwargs: Any) -> Any:
        given = self._rejection.bind(*args, **kwargs).arguments
        metadata, counts = given["sampling_metadata"], given["num_draft_tokens"]
        rows = [row for row, count in enumerate(counts) for _ in range(count)]
        heat = [0.0] * len(counts) if metadata.all_greedy else metadata.temperature.tolist()
        seeds = [_seed(metadata.generators, it) for it in rows]
        draws = split(self.draws(given["target_logits"], [heat[it] == 0 for it in rows], seeds), counts)
        self.note_draws([it for own, last in zip(draws, self._last, strict=True) for it in (*own, last)], self._counts)
        self.view.drafts = dict(zip(self._worker.row_ids, self._drafts or (), strict=False))
        return self._tokens()

    @ours
    def _mask(self, logits: Any, bitmask: Any, *, indices: Any = None, **unused: Any) -> None:
        """In place of xgrammar's kernel."""
        if self.is_on:
            for row in range(len(logits)) if indices is None else np.asarray(indices).tolist():
                apply_mask(logits[row].numpy(), bitmask[row].numpy())


class _Entry:
    """One of vLLM's samplers, whose call goes through us."""

    def __init__(self, real: Any, call: Callable[..., Any]) -> None:
        self._real, self._call = real, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _seed(generators: dict[int, Any], row: int) -> int | None:
    return generators[row].seed if row in generators else None


class Generator:
    """The runner winds a seeded request's generator back after a prefill chunk, which only a GPU's can do."""

    seed: int | None = None

    def __init__(self, device: Any = None) -> None:
        self._offset = 0

    def manual_seed(self, seed: int) -> "Generator":
        self.seed = seed
        return self

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> None:
        self._offset = offset
