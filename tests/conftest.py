import signal
import socket

import pytest

import vllm_trace
from tests.support import SAMPLE


def pytest_addoption(parser):
    parser.addoption("--matrix", action="store_true", help="also run the tests marked `matrix`")
    parser.addoption("--update-screens", action="store_true", help="write the viewer's snapshots anew")


def pytest_configure():
    """A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--matrix"):
        left_out = [item for item in items if item.get_closest_marker("matrix")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def session():
    """Real engines, each imported once for the whole run."""
    with vllm_trace.Session() as session:
        yield session


@pytest.fixture(autouse=True)
def _keep_the_releases_imported(request):
    """A session closes the engine that was used least recently. That should be one which a single test has patched."""
    if "session" in request.fixturenames:
        engines = request.getfixturevalue("session").engines
        for engine, _ in list(engines._open.values()):
            if engine.name in (*SAMPLE, "0.35.0") and not (engine.patched or engine.code):
                engines.get(engine.name)


@pytest.fixture
def offline():
    """An index on a port of our own, where nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield {"UV_DEFAULT_INDEX": f"http://127.0.0.1:{closed.getsockname()[1]}/simple", "UV_HTTP_RETRIES": "0"}
