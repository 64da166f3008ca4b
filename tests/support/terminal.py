"""Run a command in a real pseudo-terminal. The viewer's benchmark uses this too."""

import contextlib
import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time

_ESCAPES = re.compile(r"\x1b\[[0-9;?<>=$ ]*[A-Za-z]")


class Terminal:
    def __init__(self, command, size=(120, 40), env=None):
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
        inherited = {name: it for name, it in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
        environment = {**inherited, "TERM": "xterm-256color", **(env or {})}
        self.raw, self._seen = b"", 0
        self.last_output = self.began = time.monotonic()
        self.process = subprocess.Popen(
            list(map(str, command)), stdin=theirs, stdout=theirs, stderr=theirs, env=environment, start_new_session=True
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)

    def type(self, keys):
        self._seen, self.began = len(self.raw), time.monotonic()
        os.write(self._ours, keys.encode())

    def _read(self, seconds):
        with contextlib.suppress(OSError):  # the command has ended
            if select.select([self._ours], [], [], seconds)[0]:
                self.raw += os.read(self._ours, 1 << 20)
                self.last_output = time.monotonic()
                return True
        return False

    def wait_for(self, words, seconds=600):
        """Returns the seconds from the last keys until they were printed."""
        while words not in (text := _ESCAPES.sub("", self.raw[self._seen :].decode(errors="replace"))):
            assert self._read(1) or (self.process.poll() is None and time.monotonic() < self.began + seconds), text[
                -2000:
            ]
        return self.last_output - self.began

    def wait_until_quiet(self, seconds):
        """Returns the seconds from the last keys to the last output."""
        while self._read(seconds):
            pass
        return self.last_output - self.began

    def exit_code(self):
        while self.process.poll() is None:
            self._read(0.05)
        return self.process.returncode
