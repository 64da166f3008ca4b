"""Follow the V2 runner's Sampler, RejectionSampler, PromptLogprobsWorker and StructuredOutputsWorker."""

import functools
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from vllm.v1.worker.gpu import model_runner

from vllm_trace.engine.standins.link import ours
from vllm_trace.engine.worker.order import tensors
from vllm_trace.engine.worker.sampler.base import FollowedSampler, signature, split


class V2Sampler(FollowedSampler):
    def install(self, runner: Any) -> None:
        self._real, prompts = runner.sample, runner.prompt_logprobs_worker
        for name in ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs"):
            if hasattr(prompts, name):
                setattr(prompts, name, self.scoring_prompts(getattr(prompts, name)))
        if self.failure is None:
            self.attempt(lambda: self._find_seams(runner), lambda: None)

    @ours
    def _find_seams(self, runner: Any) -> None:
        """The functions that choose, wherever these parts have imported them."""
        parts = (runner.sampler, runner.sampler.sampling_states, getattr(runner, "rejection_sampler", None))
        for module in (model_runner, *(sys.modules[type(it).__module__] for it in parts if it is not None)):
            for name, real in vars(module).items():
                if name == "apply_top_k_top_p":
                    self.seams.append((module, name, self.note_filters))
                elif name == "gumbel_sample":
                    self.seams.append((module, name, functools.partial(self._gumbel, real)))
                elif name.endswith("rejection_sample"):
                    self.seams.append((module, name, functools.partial(self._reject, real)))
        if not any(name == "gumbel_sample" for _, name, _ in self.seams):
            raise LookupError("the Sampler no longer chooses with gumbel_sample")

    def sample(self, only_the_choice: Callable[..., Any], hidden_states: Any, batch: Any, grammar_output: Any) -> Any:
        """In place of the runner's `sample`."""
        tensors.launch([batch.cu_num_logits])
        with tensors.unobserved():
            self._counts: list[int] = [end - start for start, end in pairwise(batch.cu_num_logits.tolist())]
        instead = functools.partial(only_the_choice, hidden_states, batch, self._counts)
        if not self.is_on:
            return instead()
        return self.attempt(lambda: self._real(hidden_states, batch, grammar_output), instead)

    def _note(self, logits: Any, given: dict[str, Any]) -> None:
        with tensors.unobserved():
            states = given["expanded_idx_mapping"].numpy()
            heat, seeds = given["temperature"].numpy()[states], given["seed"].numpy()[states]
        if given.get("apply_temperature"):
            logits = logits / torch.from_numpy(heat + (heat == 0))[:, None]
        with tensors.unobserved():
            draws = self.draws(logits, (heat == 0).tolist(), seeds.tolist(), given["pos"].tolist())
        self.note_draws(draws, self._counts)

    @ours
    def _gumbel(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        """Early releases sample after each draft too, and compare afterwards."""
        given, width = _by_name(real, args, kwargs), max(self._counts)
        self._note(given["logits"], given)
        tokens = self._worker.choose(self._counts, width, torch.int64)[0]
        if width == 1:
            return tokens.view(-1)
        return tokens[torch.arange(width) < torch.tensor(self._counts)[:, None]].clamp(min=0)

    @ours
    def _reject(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        given, drafts = _by_name(real, args, kwargs), None
        if "target_logits" in given:
            self._note(given["target_logits"], given)
            drafts = [it[1:] for it in split(given["draft_sampled"].tolist(), self._counts)]
            self.view.drafts = dict(zip(self._worker.row_ids, drafts, strict=False))
        width = self._worker.runner.num_speculative_steps + 1
        tokens, numbers = self._worker.choose(self._counts, width, torch.int64, drafts)
        return tokens, torch.tensor(numbers, dtype=torch.int32)


def _by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(signature(function).parameters, args, strict=False), **kwargs)
