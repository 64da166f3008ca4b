"""An engine's exception, as reports show it."""

from dataclasses import dataclass

from vllm_trace.traces.events import Crash


def on_the(engine: str) -> str:
    """As in "on the decoder" and "on rank 1"."""
    return f"on {engine}" if engine[-1].isdigit() else f"on the {engine}"


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    source: str


@dataclass(frozen=True)
class Raised:
    """The engine's exception. Its place is the innermost frame of the code that a replay runs."""

    step: int
    request: str | None
    message: str
    type: str
    file: str | None
    line: int | None
    function: str | None
    traceback: tuple[Frame, ...]
    kind: str = "exception"
    engine: str | None = None
    """Where there are several, the one that raised it."""

    @classmethod
    def of(cls, crash: Crash) -> "Raised":
        fields, traceback = crash.fields, crash.fields.get("traceback", ())
        frames = tuple(Frame(it["file"], it["line"], it["function"], it["source"]) for it in traceback)
        file, line, function = fields.get("file"), fields.get("line"), fields.get("function")
        # A bare assert has no message but its own text.
        message = crash.message or (frames[-1].source if frames else "")
        return cls(fields.get("step", 0), crash.request_id, message, crash.name, file, line, function, frames)

    @property
    def summary(self) -> str:
        where = self.function or (self.traceback[-1].function if self.traceback else "an unknown place")
        return f"{self.type} in {where}" + (f" {on_the(self.engine)}" if self.engine else "")
