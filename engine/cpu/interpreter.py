"""Fit Triton's interpreter to running vLLM's kernels, unchanged, at every step."""

import dataclasses
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter


def install() -> None:
    _interpret_for_good()
    _keep_conditions_boolean()
    # The overflow checks feed assertions that are off, and double the cost of integer arithmetic.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # libdevice is a GPU library; the rejection sampler takes this one function from it.
    libdevice.log1p = lambda x: tl.log(1.0 + x)


def _interpret_for_good() -> None:
    """Switch the language to its interpreted form once, as this process will never compile a kernel.

    Triton does so at each launch and at each call within a kernel, which takes longer than the kernels.
    """
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    nothing_to_restore = interpreter._LangPatchScope()
    interpreter._patch_lang = lambda _kernel: nothing_to_restore


def _keep_conditions_boolean() -> None:
    """Triton labels a comparison with its operands' type, so a broadcast one is refused as a mask."""
    builder = interpreter.interpreter_builder
    splat = builder.create_splat

    def splat_keeping_type(block_type: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(block_type, scalar)

    builder.create_splat = splat_keeping_type
