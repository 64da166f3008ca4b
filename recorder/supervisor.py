"""Supervise the follower, the process that replays a recording live to check it and take checkpoints.

Its findings are reported and saved. If it lags, fails or is off, the server is asked to take the checkpoints itself.
"""

import math
import time
from typing import Any

from vllm_trace.engine.tap.unpack import IN_A_TURN, WANTS_CHECKPOINT, unpack_checkpoint
from vllm_trace.recorder.following import Follower
from vllm_trace.recorder.notice import Notices, say
from vllm_trace.recorder.ring import Ring
from vllm_trace.recorder.settings import Settings, format_size
from vllm_trace.recorder.store import Store
from vllm_trace.traces.format.checkpoints import pack_checkpoint
from vllm_trace.traces.limits import step_seconds

_DELAY_SECONDS = 3.0
"""An engine that lives no longer than this is spared the follower's import of vLLM."""
_PAUSE_SECONDS = 30.0
"""Between checkpoints that are taken only to let the follower go on. It doubles each time."""
_MOST_LAG, _MOST_DEATHS, _MOST_TOLD = 16, 5, 20
_MOST_DOUBLINGS = 9


class Supervisor:
    def __init__(self, store: Store, ring: Ring, settings: Settings, server: list[Any], notices: Notices) -> None:
        self._store, self._ring, self._settings, self._server, self._notices = store, ring, settings, server, notices
        self._follower: Follower | None = None
        self._start_at = time.monotonic() + _DELAY_SECONDS if settings.follow else math.inf
        self._deaths = self._step = self._head = self._unproven = self._rescues = 0
        self._moved_at, self._rescue_at, self._is_lost = time.monotonic(), 0.0, False
        self._ask_at: float | None = None
        self._refusals = 0
        self._told: set[tuple[str, str | None]] = set()

    def poll(self, step: int) -> None:
        """Start the follower when it is due, and handle its messages. `step` is the last that was stored."""
        now, store, self._step = time.monotonic(), self._store, step
        if self._follower is None and now > self._start_at and (store.size or store.number > 1):
            self._start_at = now + _PAUSE_SECONDS  # in case it can't be started
            self._follower = Follower(store.folder, *self._server)
        while self._follower is not None and not self._follower.messages.empty():
            kind, *values = self._follower.messages.get()
            getattr(self, f"_on_{kind}")(*values)
        if self._ask_at is not None and now > self._ask_at:
            self._ask_at = None
            self.ask_for_a_checkpoint()
        is_behind = self._follower is not None and store.number - self._follower.segment > _MOST_LAG
        if store.since_a_start > 2.5 * store.window_bytes:
            self._fall_back("the follower is behind" if self._follower else "no follower runs")
        elif (is_behind or self._is_lost) and now > self._rescue_at:
            self._fall_back("the follower is behind")
            self._rescues += self._is_lost
            self._rescue_at = now + _PAUSE_SECONDS * 2**self._rescues
        self._look_for_a_hang(now)

    def _fall_back(self, why: str) -> None:
        if not self._is_lost and self._settings.follow:
            self._notices.once("behind", f"{why}, so the server takes checkpoints, and some steps go unchecked.")
        self.ask_for_a_checkpoint()

    def ask_for_a_checkpoint(self) -> None:
        if self._ask_at is None:
            self._ring.flags[WANTS_CHECKPOINT] = 1

    def ask_again_later(self) -> None:
        """Ask for another checkpoint after a useless one. Each stops the engine, so the pause doubles each time."""
        self._ask_at = time.monotonic() + 2**self._refusals
        self._refusals = min(self._refusals + 1, _MOST_DOUBLINGS)

    def took_checkpoint(self, size: int) -> None:
        """Note that the server took a checkpoint before the newest segment."""
        self._ring.flags[WANTS_CHECKPOINT], self._is_lost, self._unproven = 0, False, 0
        if self._follower is not None:
            self._follower.snapshot = self._store.number
        self.check_size(size)

    def check_size(self, checkpoint: int) -> None:
        """Warn if three checkpoints of this size would take more than half of --keep."""
        budget = self._store.budget
        if (needed := max(6 * checkpoint, 10**6) * (budget.keep // budget.share)) > budget.keep:
            self._notices.once(
                "size",
                f"--keep {format_size(budget.keep)} is too small for three checkpoints and their steps, so the trace "
                f"may have gaps. It needs {format_size(needed)}.",
            )

    def stop(self) -> None:
        if self._follower is not None:
            self._follower.stop()
        self._follower, self._start_at = None, math.inf

    def _look_for_a_hang(self, now: float) -> None:
        if self._ring.head != self._head or not self._ring.flags[IN_A_TURN]:
            self._head, self._moved_at = self._ring.head, now
        elif now - self._moved_at > 2 * step_seconds():
            words = f"stall: the engine has been in step {self._step} for {now - self._moved_at:.0f} s"
            self._report(("hang", None), words)
            self._moved_at = math.inf
            self._store.save(self._store.number, [])

    def _on_finding(self, segment: int, finding: dict[str, Any]) -> None:
        whose = f", request {finding['request']!r}" if finding["request"] else ""
        words = f"the {finding['kind']} check broke at step {finding['step']}{whose}: {finding['message']}"
        self._report((finding["rule"], finding["request"]), words)
        self._store.save(segment, [finding])

    def _report(self, what: tuple[str, str | None], words: str) -> None:
        if what not in self._told and len(self._told) < _MOST_TOLD:
            self._told.add(what)
            trace = self._store.folder.parent
            more = " No more findings are told here; `trace show` lists them." if len(self._told) == _MOST_TOLD else ""
            say(f"{self._store.folder}: {words}. Its window is saved. Next: trace snapshot {trace} -o COPY{more}")

    def _on_checkpoint(self, segment: int, step: int, time_us: int, values: list[Any]) -> None:
        data = pack_checkpoint(unpack_checkpoint(step, time_us, values))
        self.check_size(len(data))
        self._store.add_checkpoint(segment, data)
        self._unproven = segment

    def _on_lost(self, why: str, is_final: bool) -> None:
        """The follower's replay has diverged. Its last checkpoint may be to blame, so that is removed."""
        self._notices.once("lost", f"the follower can't go on: {why.rstrip('.')}. The server takes the checkpoints.")
        self._store.remove_checkpoint(self._unproven)
        self._is_lost, self._unproven = not is_final, 0
        if is_final:
            self.stop()

    def _on_retired(self) -> None:
        self._follower, self._start_at = None, 0.0

    def _on_died(self, how: str) -> None:
        self._deaths, self._follower = self._deaths + 1, None
        self._notices.once("died", f"the follower has died ({how}), and is started again.")
        self._start_at = time.monotonic() + 4**self._deaths / 4
        if self._deaths >= _MOST_DEATHS:
            self._on_lost(f"it has died {self._deaths} times", True)
