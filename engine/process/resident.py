"""Inside a process that has imported vLLM: fork an engine's process for each tool that connects. See `warm.py`.

The resident itself runs no job, so every fork starts from the same state.
"""

import contextlib
import json
import os
import select
import signal
import socket
import struct
import sys
import time

LISTENER = "VLLMTRACE_LISTENER"
"""Holds the descriptor, the path and the inode of its socket, and how many seconds it may be idle."""
NUMBER = struct.Struct("i")
_SECONDS_A_LOOK, _LONGEST_MESSAGE = 0.25, 2**16


class Resident:
    def __init__(self, described: str) -> None:
        descriptor, self._path, self._inode, self._idle_seconds = json.loads(described)
        self._listener = socket.socket(fileno=descriptor)
        self._forks: dict[socket.socket, int] = {}
        """Their ids, by the connection to their tool."""

    def serve(self, *, stays: bool) -> None:
        """Returns only in a fork, whose standard streams and folder are then those that its tool has sent."""
        sys.stdout.flush()
        for stream in (1, 2):  # they were the first tool's log, in case the import died
            os.dup2(0, stream)
        busy_at = time.monotonic()
        while True:
            if self._forks:
                busy_at = time.monotonic()
            is_known = self._has_its_socket()
            if is_known and not (stays and time.monotonic() - busy_at < self._idle_seconds):
                with contextlib.suppress(OSError):
                    os.unlink(self._path)
                is_known = False
            # A tool that connected just before the socket went is still served.
            patience = _SECONDS_A_LOOK if is_known or self._forks else 0
            ready = select.select([self._listener, *self._forks], [], [], patience)[0]
            self._reap(hung_up=ready)
            if self._listener in ready:
                if self._fork():
                    return
            elif not (is_known or self._forks):
                os._exit(0)

    def _has_its_socket(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(os.stat(self._path).st_ino == self._inode)
        return False

    def _reap(self, hung_up: list[socket.socket]) -> None:
        for connection, pid in list(self._forks.items()):
            if connection in hung_up:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, 0 if connection in hung_up else os.WNOHANG)
            if ended:
                del self._forks[connection]
                with connection, contextlib.suppress(OSError):
                    connection.send(NUMBER.pack(os.waitstatus_to_exitcode(status)))

    def _fork(self) -> bool:
        """Returns whether this is the fork."""
        connection, _ = self._listener.accept()
        descriptors: list[int] = []
        try:
            message, descriptors, _, _ = socket.recv_fds(connection, _LONGEST_MESSAGE, 3)
            (data, log, folder), variables = descriptors, json.loads(message)
            if pid := os.fork():
                self._forks[connection] = pid
                connection.send(NUMBER.pack(pid))
                return False
            for it in (connection, self._listener, *self._forks):
                it.close()
            for stream, descriptor in enumerate((data, data, log)):
                os.dup2(descriptor, stream)
            with contextlib.suppress(PermissionError):  # then the tool has no relative path either
                os.fchdir(folder)
            os.environ.update(variables)
            return True
        except (OSError, ValueError):  # the tool has gone
            if connection not in self._forks:
                connection.close()
            return False
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
