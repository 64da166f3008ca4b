"""What a model runner owes the parts around it, which a replay stands in for: connector, drafter and memory pools.

No token shows a lapse here, since the stand-ins need nothing. So they listen, and say what a real one would have
lacked. This is judged in scenarios only.
"""

from collections.abc import Callable

from vllm_trace.engine.interface import Duty

Report = Callable[[Duty, str, str], None]
"""Takes the way in which the duty was neglected, and a message."""
