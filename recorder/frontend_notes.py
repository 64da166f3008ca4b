"""Carry the frontend's notes from the API server's process to the packers of the engines on its machine.

Each packer listens on the first free one of a row of abstract Unix sockets, which need no disk, and both ends accept
only their own user. Every packer gets every note, and keeps those about its own engine's requests. A note that finds
no packer, or a full queue, is dropped.
"""

import contextlib
import hashlib
import itertools
import json
import os
import queue
import select
import socket
import struct
import threading
from pathlib import Path

from vllm_trace.traces import events as ev

_MOST_PACKERS, _MOST_QUEUED, _LONGEST = 64, 2**14, 2**16
_MOST_REQUESTS = 2**16
_SECONDS_TO_SEND = 1.0


def _address(trace: Path, number: int) -> str:
    return f"\0vllm-trace-{os.getuid()}-{hashlib.sha256(bytes(trace)).hexdigest()[:24]}-{number}"


def _is_of_our_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("3I", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.getuid())


class Sender:
    """In the API server. Its event loop only puts a note into a queue, and a thread does the rest."""

    def __init__(self, trace: Path) -> None:
        self._trace, self._pid = trace, 0
        self._connections: dict[int, socket.socket] = {}

    def send(self, note: ev.Note) -> None:
        if self._pid != os.getpid():  # not before, since the server may yet fork its engines
            self._pid, self._queue = os.getpid(), queue.SimpleQueue[ev.Note]()
            threading.Thread(target=self._keep_sending, name="vllm-trace", daemon=True).start()
        if self._queue.qsize() < _MOST_QUEUED:
            self._queue.put(note)

    def _keep_sending(self) -> None:
        while True:
            message = json.dumps(self._queue.get()).encode()
            for number in itertools.takewhile(self._is_connected, range(_MOST_PACKERS)):
                try:
                    self._connections[number].send(message)
                except OSError:
                    self._connections.pop(number).close()

    def _is_connected(self, number: int) -> bool:
        if number not in self._connections:
            with contextlib.suppress(OSError, AttributeError), contextlib.ExitStack() as closing:
                connection = closing.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                connection.settimeout(_SECONDS_TO_SEND)
                connection.connect(_address(self._trace, number))
                if _is_of_our_user(connection):
                    self._connections[number] = connection
                    closing.pop_all()
        return number in self._connections


class Receiver:
    """In a packer. It never waits."""

    def __init__(self, trace: Path) -> None:
        self._connections: list[socket.socket] = []
        self._requests: dict[str, None] = {}
        self._listener = _listening(trace)

    def note_a_request(self, request_id: str) -> None:
        self._requests[request_id] = None
        if len(self._requests) > 2 * _MOST_REQUESTS:
            self._requests = dict.fromkeys(list(self._requests)[_MOST_REQUESTS:])

    def is_ours(self, note: ev.Note) -> bool:
        """Ask once the engine's events from before it have been seen."""
        return note.request_id is None or self._requests.pop(note.request_id, False) is None

    def receive(self) -> list[ev.Note]:
        if self._listener is None or not select.select([self._listener, *self._connections], [], [], 0)[0]:
            return []
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                connection.setblocking(False)
                self._connections.append(connection) if _is_of_our_user(connection) else connection.close()
        notes = []
        for connection in list(self._connections):
            with contextlib.suppress(BlockingIOError, ConnectionError, ValueError, TypeError):
                while message := connection.recv(_LONGEST):
                    notes.append(ev.Note(*json.loads(message)))
                self._connections.remove(connection)
                connection.close()
        return notes


def _listening(trace: Path) -> socket.socket | None:
    """None where there are no abstract sockets, as on macOS."""
    for number in range(_MOST_PACKERS):
        with contextlib.suppress(OSError), contextlib.ExitStack() as closing:
            listener = closing.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.bind(_address(trace, number))
            listener.listen()
            listener.setblocking(False)
            closing.pop_all()
            return listener
    return None
