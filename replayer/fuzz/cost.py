"""Estimate how long a case takes, so that a search can share out its time. By a clock, a seed's search would vary.

The unit is one step of a plain engine. The weights are rounded from `benchmarks/exploring.py`'s rates.
"""

from vllm_trace.traces.scenario.connectors import engine_names
from vllm_trace.traces.scenario.schema import Scenario

USUAL_STEPS = 16
"""Of a case that has yet to run."""
_BUILDING = 4
"""Building an engine takes as long as so many of its steps."""
_WITH_A_REAL_CONNECTOR, _WITH_THE_WORKER = 1, 3


def cost_of(scenario: Scenario, steps: int, *, worker: bool = False) -> int:
    a_step = 1 + _WITH_A_REAL_CONNECTOR * bool(scenario.connector) + _WITH_THE_WORKER * worker
    return (_BUILDING + steps) * a_step * max(len(engine_names(scenario)), 1)
