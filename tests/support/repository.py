"""A git repository that a test builds on a real release."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Repository:
    path: Path
    commits: list

    def git(self, *arguments):
        names = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
        environment = {**os.environ, **names, "GIT_CONFIG_GLOBAL": os.devnull}
        return subprocess.check_output(
            ["git", "-c", "gc.auto=0", *arguments], cwd=self.path, env=environment, text=True
        )

    def edit(self, name, old, new):
        text = (self.path / name).read_text()
        assert text.count(old) == 1
        (self.path / name).write_text(text.replace(old, new))

    def files(self):
        return {path: path.stat().st_mtime_ns for path in self.path.rglob("*")}

    def clone(self, folder):
        self.git("clone", "--quiet", ".", str(folder))
        return Repository(folder, self.commits)
