"""The background process that builds the viewer's index of a run. It ends when the viewer does."""

import contextlib
import os
import pickle
import signal
import sys
import threading

from vllm_trace.replayer.journal.filling import fill
from vllm_trace.replayer.journal.store import Store
from vllm_trace.replayer.session import Session


def main() -> None:
    subject, folder, replays = pickle.load(sys.stdin.buffer)  # from our own parent
    os.nice(10)
    signal.signal(signal.SIGTERM, lambda *args: sys.exit())
    threading.Thread(target=_end_with_the_viewer, daemon=True).start()
    with (
        contextlib.closing(Store(folder / subject.states_file)) as store,
        Session(lambda it: store.write(doing=it)) as session,
    ):
        fill(subject, folder, session.fill if replays else None)


def _end_with_the_viewer() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)  # this process leads its own group, which holds any download


if __name__ == "__main__":
    main()
