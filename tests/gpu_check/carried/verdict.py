"""Judge the results of the three runs."""

from collections import Counter

MODES = ("unrecorded", "recorded", "planted")
REQUIRED = ("overlapping batches", "aborts in flight", "accepted drafts", "rejected drafts")


def differences(unrecorded, recorded):
    """What recording has changed, in words."""
    found = []
    for request_id in sorted({*unrecorded["tokens"], *recorded["tokens"]}):
        without, with_it = (run["tokens"].get(request_id) for run in (unrecorded, recorded))
        if without != with_it:
            found.append(f"Request {request_id!r} got {without} unrecorded, and {with_it} recorded.")
    if added := added_syncs(unrecorded, recorded):
        found.append(f"Recording adds or moves {added.total()} waits for the device. The first: {next(iter(added))}.")
    return found


def added_syncs(unrecorded, recorded):
    return Counter(recorded["syncs"]) - Counter(unrecorded["syncs"])


def problems(results, device):
    """`results` has the result of each of MODES. The check has passed if this returns nothing."""
    unrecorded, recorded, planted = (results[mode] for mode in MODES)
    found = differences(unrecorded, recorded)
    found += [f"The run had no {it}, so it proves too little." for it in REQUIRED if not recorded["met"].get(it)]
    if not any(it.startswith("Event.synchronize") for it in unrecorded["syncs"]):
        found.append("vLLM's own waits for its outputs were not seen, so an added one could be missed.")
    if not any("carried/run.py" in it for it in added_syncs(unrecorded, planted)):
        found.append("The wait that was planted in the tap was not seen, so a real one would be missed.")
    if device == "cuda" and not any("CUDA operation" in it for it in added_syncs(unrecorded, planted)):
        found.append("torch did not report the planted wait, so a blocking copy would be missed.")
    return found
