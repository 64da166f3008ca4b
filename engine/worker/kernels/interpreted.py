"""Hand a kernel to Triton's interpreter, in a process whose vLLM was imported without Triton."""

import importlib
import inspect
import os
import sys
import textwrap
from typing import Any


def interpreted(kernel: Any) -> Any:
    os.environ["TRITON_INTERPRET"] = "1"  # each job ends with the environment as it found it
    if "triton" not in sys.modules:
        # Only for this import: vLLM and torch have decided that there is no Triton, and must go on thinking so.
        sys.path.append(kernel.triton)
        importlib.import_module("triton.runtime.interpreter")
        importlib.import_module("vllm_trace.engine.cpu.interpreter").keep_conditions_boolean()
        sys.path.remove(kernel.triton)
    triton = sys.modules["triton"]
    helpers = {name: interpreted(helper) for name, helper in kernel.helpers.items()}
    names = {**kernel.fn.__globals__, **helpers, "triton": triton, "tl": triton.language}
    # The interpreter reads the source again, so the function keeps its file and its lines.
    source = "\n" * (kernel.fn.__code__.co_firstlineno - 1) + textwrap.dedent(inspect.getsource(kernel.fn))
    exec(compile(source, kernel.fn.__code__.co_filename, "exec"), names)
    defined = names[kernel.__name__]
    return defined.__func__ if isinstance(defined, staticmethod) else defined
