"""Run uv with the user's package sources. uv reads its own settings; pip's are translated for it."""

import ast
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import uv

_UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_CONFIG_FILE")
_PIP_TO_UV = {"cert": "SSL_CERT_FILE", "proxy": "ALL_PROXY", "timeout": "UV_HTTP_TIMEOUT"}
_TRUE = ("1", "true", "yes", "on")


class InstallFailed(Exception):
    """uv has failed. The message is its own, on one line."""


def run_uv(*arguments: str | Path, stdin: str = "") -> str:
    pip = _pip_settings()
    environment = dict(os.environ)
    for setting, variable in _PIP_TO_UV.items():
        if setting in pip:
            environment.setdefault(variable, pip[setting])
    # Sources go in the environment and not on the command line, since their URLs can hold passwords.
    if arguments[0] == "pip" and not _uv_has_its_own_index():
        environment = {**_sources(pip), **environment}
        if pip.get("no-index", "").lower() in _TRUE:
            arguments = (*arguments, "--no-index")
    done = subprocess.run(
        [uv.find_uv_bin(), "--quiet", "--color=never", *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        env=environment,
        # A project in the working directory must not add its constraints to an engine.
        cwd=os.sep,
    )
    if done.returncode:
        words = " ".join(done.stderr.split()).encode("ascii", "ignore").decode()
        raise InstallFailed(" ".join(words.removeprefix("error:").split())[:600])
    return done.stdout


def _sources(pip: dict[str, str]) -> dict[str, str]:
    links = [link for link in pip.get("find-links", "").split() if "://" in link or os.path.exists(link)]
    variables = {
        "UV_INDEX_URL": pip.get("index-url", ""),
        "UV_EXTRA_INDEX_URL": " ".join(pip.get("extra-index-url", "").split()),
        "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
        "UV_FIND_LINKS": ",".join(link if "://" in link else os.path.abspath(link) for link in links),
    }
    if variables["UV_EXTRA_INDEX_URL"]:
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # as pip treats several indexes
    return {name: value for name, value in variables.items() if value}


def _uv_has_its_own_index() -> bool:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = [path for path in (home / "uv/uv.toml", Path("/etc/uv/uv.toml")) if path.is_file()]
    return any(map(os.environ.get, _UV_INDEX_VARIABLES)) or any(b"index" in it.read_bytes() for it in files)


@cache
def _pip_settings() -> dict[str, str]:
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    found = dict(line.split("=", 1) for line in listed.stdout.splitlines() if "=" in line)
    return {
        key.partition(".")[2].replace("default-timeout", "timeout"): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for key, value in found.items()
        if key.startswith(section)
    }
