"""How the two sides differ in cases that are clean on both. A change may mean to, so none of it is a failure."""

from collections import Counter
from collections.abc import Iterator

from vllm_trace.replayer.check_change.difference import Compared

_ENOUGH = 5
"""A feature that the base uses in fewer cases may be missing on the other side by chance."""


class Contrast:
    def __init__(self) -> None:
        self._cases = 0
        self._differences: Counter[tuple[str, bool]] = Counter()
        self._on_the_base, self._on_the_changed_code = Counter[str](), set[str]()

    def note(self, compared: Compared) -> None:
        changed, base = compared.changed, compared.base
        self._on_the_changed_code |= changed.features
        if base is None or any(it.failure or it.obstacle for it in (changed, base)):
            return
        self._cases += 1
        self._on_the_base.update(base.features)
        more = {"tokens": changed.tokens_scheduled - base.tokens_scheduled, "steps": changed.steps - base.steps}
        more["copies"] = changed.blocks_copied - base.blocks_copied
        self._differences.update((what, count > 0) for what, count in more.items() if count)

    def lost_features(self) -> Iterator[str]:
        for feature, count in sorted(self._on_the_base.items()):
            if count >= _ENOUGH and feature not in self._on_the_changed_code:
                yield f"The base {feature} in {count:,} cases, and the changed code never does."

    def notes(self) -> Iterator[str]:
        counts, cases = self._differences, f"Of {self._cases:,} clean cases that ran on both sides"
        if counts.total():
            tokens = f"computes more tokens in {counts['tokens', True]:,} and fewer in {counts['tokens', False]:,}"
            steps = f"takes more steps in {counts['steps', True]:,} and fewer in {counts['steps', False]:,}"
            yield f"{cases}, the changed code {tokens}, and {steps}."
            if any(copies := (counts["copies", True], counts["copies", False])):
                yield f"Its KV connector copies more blocks in {copies[0]:,} of them, and fewer in {copies[1]:,}."
        elif self._cases:
            yield f"{cases}, each takes as many steps and computes as many tokens as on the base."
