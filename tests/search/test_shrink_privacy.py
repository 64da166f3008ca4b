"""A shrunk scenario holds none of its input's text, from the first time that it is written."""

import pytest

from tests.support import TESTS, scenario
from vllm_trace.replayer.shrink import command as shrinking

SAMPLING = 'seed=987654, stop=["secret"], extra_args={secret="x"}, allowed_token_ids=[4321], logit_bias={4321=1.0}'
SCRIPT = f"""
{{do="call", method="wake_up", args=[["secret", "weights"]]}},
{{do="submit", id="secret-1", prompt="5-9", salt="secret", lora="secret", sampling={{{SAMPLING}}}}},
{{do="submit", id="secret-2", prompt="5-9", sampling={{structured_outputs={{choice=["secret", "secrets"]}}}}}},
{{do="submit", id="secret-3", prompt="100-107"}}, {{do="step"}}, {{do="abort", id="secret-3"}},
{{do="submit", id="secret-3", prompt="200-219", images=[{{name="secret", at=1, length=2}}]}},
"""
ENGINE = """title = "secret"
[engine]
async_scheduling = true
max_loras = 2
served_model_name = "secret"
additional_config = {secret=1}
kv_transfer_config = {kv_connector_extra_config={key="secret"}}
"""


@pytest.fixture
def drafts(monkeypatch):
    """Every text that the file has held, and that Ctrl-C could have left."""
    written, write = [], shrinking.replace_text

    def note(path, text):
        written.append(text)
        write(path, text)

    monkeypatch.setattr(shrinking, "replace_text", note)
    return written


def test_no_key_keeps_its_text(session, tmp_path, drafts):
    source = scenario(tmp_path, "0.17.1", SCRIPT, ENGINE)
    assert session.shrink(source, tmp_path / "small.toml", worker=False, jobs=1).after.requests == 1
    assert "structured_outputs" in drafts[0] and "wake_up" in drafts[0]
    assert [word for word in ("secret", "987654", "4321") if word in "".join(drafts)] == []


@pytest.mark.matrix
def test_a_grammar_that_does_not_compile_becomes_another(session, tmp_path, drafts):
    done = session.shrink(TESTS / "faults/private-grammar.toml", tmp_path / "small.toml", jobs=1)
    assert 'regex="("' in done.scenario
    assert "private" not in "".join(drafts) + str(done.to_json())
    assert session.replay(tmp_path / "small.toml").outcome == "failed"
