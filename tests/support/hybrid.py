"""A scenario for a model with Mamba state: chunked prompts, answers that cross blocks, and hits on both."""

SCRIPT = """
{do="submit", id="a", prompt="100-129", max_tokens=24, says="130-153"},
{do="submit", id="short", prompt="500-502", max_tokens=5}, {do="step", times=3},
{do="submit", id="b", prompt="200-240", max_tokens=12}, {do="drain"},
{do="submit", id="next turn", prompt="100-150", max_tokens=4},
{do="submit", id="same prompt", prompt="200-240", max_tokens=3},
{do="submit", id="question", prompt="100-117 7", max_tokens=3},
"""
DRAFTS = 'async_scheduling = true\nspeculative_config = {method="eagle", num_speculative_tokens=3}\n'
GDN, CHECKPOINTS = 'mamba_type = "gdn"\n', "mamba_checkpoint_alignment = 1\n"


def hybrid(engine="", model=""):
    return f"[engine]\nmax_num_batched_tokens = 32\n{engine}[model]\nmamba = true\nwrong_draft_every = 3\n{model}"
