"""Join the groups of a search that are forms of one bug.

One bug shows in many ways: a broken rule may or may not lead to a crash, and a request can be taken away by an abort or
by a pause. Two groups are joined if they share a fault, and the one needs nothing that the other doesn't.
"""

from collections.abc import Sequence

from vllm_trace.replayer.cases.ingredients import essence
from vllm_trace.replayer.failure import Signature
from vllm_trace.replayer.fuzz.groups import Group
from vllm_trace.traces.raised import Raised


def bugs_among(groups: Sequence[Group]) -> list[list[Group]]:
    """The groups of each bug, the simplest first. The bugs are in the order in which they were found."""
    simplest_first = sorted(groups, key=lambda it: (len(essence(it.needs)), it.rank, it.number))
    bugs: list[list[Group]] = []
    for group in simplest_first:
        links = [(strength, other) for bug in bugs for other in bug if (strength := _link(group, other))]
        # A case with more ingredients may hold two simpler bugs, and must not join those with each other.
        kin = [other for _, other in links if essence(other.needs) == essence(group.needs)]
        kin = kin or [other for _, other in sorted(links, key=lambda it: -it[0])[:1]]
        joined = [bug for bug in bugs if any(it in bug for it in kin)]
        bugs = [bug for bug in bugs if bug not in joined]
        bugs.append([*(it for bug in joined for it in bug), group])
    return sorted(bugs, key=lambda bug: min(it.number for it in bug))


def _link(group: Group, simpler: Group) -> int:
    """How strong the sign is that the two are one bug. 0 if there is none."""
    own, other = group.first.signature, simpler.first.signature
    if not essence(simpler.needs) <= essence(group.needs):
        return int(own.rule is other.rule is None and _place(group) == _place(simpler))
    if own.rule is not None and own.rule == other.rule:
        return 4
    if any(_cause(it) == _cause(other) for it in group.minimal.fails_with_less):
        return 3
    return 2 * (own.exception is not None and own.exception == other.exception)


def _cause(signature: Signature) -> object:
    return signature.rule or signature.exception


def _place(group: Group) -> object:
    failure = group.minimal.played.failure
    return (failure.file, failure.line) if isinstance(failure, Raised) else group.number
