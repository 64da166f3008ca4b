"""Fit Triton's interpreter to running vLLM's kernels, unchanged, at every step."""

import dataclasses
import warnings
from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

# Kernels that go through the vocabulary in blocks, in a loop or along their grid's second axis, and whose
# result does not depend on the size of a block. With each, the argument where it leaves a maximum for each
# block, if it does.
VOCABULARY_KERNELS: dict[str, str | None] = {
    "_apply_grammar_bitmask_kernel": None,
    "_min_p_kernel": None,
    "_penalties_kernel": None,
    "_ranks_kernel": None,
    "_resample_kernel": "resampled_local_max_ptr",
    "_temperature_kernel": None,
    "_topk_log_softmax_kernel": None,
}


def install() -> None:
    _patch_language_once()
    keep_conditions_boolean()
    _widen_vocabulary_blocks()
    # The overflow checks feed assertions that are off, and double the cost of integer arithmetic.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # Kernels do arithmetic on masked logits and then discard it; numpy warns where a GPU is silent.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module=interpreter.__name__)
    # libdevice is a GPU library; the rejection sampler takes this one function from it.
    libdevice.log1p = lambda x: tl.log(1.0 + x)


def _patch_language_once() -> None:
    """Switch the language to its interpreted form once, as this process will never compile a kernel.

    Triton does so at each launch and at each call within a kernel, which takes longer than the kernels.
    """
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    nothing_to_restore = interpreter._LangPatchScope()
    interpreter._patch_lang = lambda _kernel: nothing_to_restore


def keep_conditions_boolean() -> None:
    """Triton labels a comparison with its operands' type, so a broadcast one is refused as a mask."""
    builder = interpreter.interpreter_builder
    splat = builder.create_splat

    def splat_keeping_type(block_type: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(block_type, scalar)

    builder.create_splat = splat_keeping_type


def _widen_vocabulary_blocks() -> None:
    """Take the vocabulary as one block: the interpreter's cost is by the operation, whatever its width."""
    run = interpreter.InterpretedFunction.run

    def run_widened(kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> Any:
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        maxima = VOCABULARY_KERNELS.get(kernel.__name__)
        needed = {"vocab_size", "BLOCK_SIZE", maxima} - {None}
        if kernel.__name__ not in VOCABULARY_KERNELS or not needed <= named.keys():
            return run(kernel, *args, grid=grid, **kwargs)
        if maxima is not None:
            # The blocks that no longer run must lose when the maxima are compared.
            named[maxima].fill_(float("-inf"))
        named["BLOCK_SIZE"] = max(named["BLOCK_SIZE"], triton.next_power_of_2(named["vocab_size"]))
        rows = (grid(named) if callable(grid) else grid)[0]
        return run(kernel, grid=(rows,), **named)

    interpreter.InterpretedFunction.run = run_widened
