"""Get an engine's process as a fork of one that has imported the release already. See `resident.py` for that side.

Most of a short replay is the import. So the resident process stays for a while after a command, for the next one. Its
socket lies in a folder of the cache that only its owner can enter.
"""

import contextlib
import hashlib
import json
import os
import resource
import select
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from vllm_trace.engine.process.resident import LISTENER, NUMBER
from vllm_trace.engine.process.spawn import last_line, start_detached
from vllm_trace.engine.provision import cache
from vllm_trace.traces.errors import InputError

SECONDS, _DEFAULT_SECONDS, _MOST_SECONDS = "VLLMTRACE_WARM_SECONDS", 300, 86400
_FOLDER, _MOST_RESIDENTS = "warm", 3
_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL")


def idle_seconds() -> int:
    """How long a resident waits for the next command. With 0 there is none: forking vLLM is safe only on Linux."""
    text = os.environ.get(SECONDS, "").strip() or str(_DEFAULT_SECONDS)
    if not text.isdecimal() or int(text) > _MOST_SECONDS:
        raise InputError(f"{SECONDS} is {text!r}. Set it to a whole number of seconds from 0 to {_MOST_SECONDS}.")
    return int(text) if sys.platform == "linux" else 0


class ForkedProcess:
    """It has what `launch.py` uses of a `ReplayProcess`. Raises OSError if the cache has no place for a socket."""

    def __init__(self, command: list[str], env: Mapping[str, str], own_env: Mapping[str, str]) -> None:
        """The resident is started with `command` and `env`. Only the fork gets `own_env`."""
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as given:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            self._control = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self._data, theirs = socket.socketpair()
            stack.enter_context(self._data)
            given.enter_context(theirs)
            given.callback(os.close, folder := os.open(".", os.O_PATH))
            self._connect(command, {it: env[it] for it in env if it not in _OF_THE_SHELL})
            socket.send_fds(
                self._control, [json.dumps(own_env).encode()], [theirs.fileno(), self._log.fileno(), folder]
            )
            self.stdin, self.stdout = stack.enter_context(self._data.makefile("wb")), self._data.makefile("rb")
            stack.enter_context(self.stdout)
            self._cleanup = stack.pop_all()
        self._pid = 0
        self._status: int | None = None
        self._mutex = threading.Lock()

    def _connect(self, command: list[str], env: dict[str, str]) -> None:
        (folder := cache.root() / _FOLDER).mkdir(0o700, exist_ok=True)
        if (found := folder.stat()).st_uid != os.getuid() or found.st_mode & 0o077:
            raise PermissionError(f"{folder} is not private")
        path = folder / f"{_key(command, env)}.socket"
        with filelock.FileLock(folder / "lock"), _short_address(path) as address:
            try:
                self._control.connect(address)
            except (FileNotFoundError, ConnectionRefusedError):
                path.unlink(missing_ok=True)
                end_residents(but=_MOST_RESIDENTS - 1)
                with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                    listener.bind(address)
                    listener.listen(socket.SOMAXCONN)
                    self._control.connect(address)
                    self._start_a_resident(command, env, listener, path)
            with contextlib.suppress(FileNotFoundError):
                os.utime(path)

    def _start_a_resident(self, command: list[str], env: dict[str, str], listener: socket.socket, path: Path) -> None:
        start_detached(
            command,
            env={**env, LISTENER: json.dumps([listener.fileno(), str(path), path.stat().st_ino, idle_seconds()])},
            pass_fds=[listener.fileno()],
            cwd="/",
            stdout=self._log,
            stderr=self._log,
        )

    def _listen(self) -> None:
        """The resident sends the fork's id, and then its exit status."""
        message = b""
        with contextlib.suppress(OSError):
            message = self._control.recv(NUMBER.size)
        if message and not self._pid:
            (self._pid,) = NUMBER.unpack(message)
        else:
            self._status = NUMBER.unpack(message)[0] if message else -signal.SIGKILL

    @property
    def pid(self) -> int:
        with self._mutex:
            if not self._pid and self._status is None:
                self._listen()
        return self._pid

    def poll(self) -> int | None:
        with self._mutex:
            while self._status is None and select.select([self._control], [], [], 0)[0]:
                self._listen()
        return self._status

    def wait(self) -> int:
        with self._mutex:
            while self._status is None:
                self._listen()
            return self._status

    def kill(self) -> None:
        """The resident kills a fork whose tool has hung up."""
        for connection in (self._control, self._data):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def last_words(self) -> str:
        return last_line(self._log)

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(ConnectionError):
            self._cleanup.close()


def end_residents(but: int = 0) -> None:
    """A resident that has lost its socket ends with its last fork. Those that were used last stay."""
    with contextlib.suppress(OSError):
        for path in sorted((cache.root() / _FOLDER).glob("*.socket"), key=lambda it: -it.stat().st_mtime_ns)[but:]:
            path.unlink(missing_ok=True)


def _key(command: list[str], env: dict[str, str]) -> str:
    """A fork inherits all this from the first command, which may have run in another container or job."""
    place = socket.gethostname(), os.readlink("/proc/self/ns/mnt"), Path("/proc/self/cgroup").read_text()
    limits = os.nice(0), sorted(os.sched_getaffinity(0)), resource.getrlimit(resource.RLIMIT_AS)
    described = json.dumps([command, env, place, limits, os.getgroups(), idle_seconds()], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:32]


@contextlib.contextmanager
def _short_address(path: Path) -> Iterator[str]:
    """The address of a socket has at most 107 bytes."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
