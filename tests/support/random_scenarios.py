"""Seeded scenarios of legal frontend behaviour. tools/soak.py runs hundreds of them."""

import json
import random

from packaging.version import Version

import vllm_trace
from tests.support import SCHEDULER, make_patch


def random_scenario(seed, release, *, risky=False):
    """Without `risky` it leaves out the features in which the tested releases have known bugs."""
    dice = random.Random(seed)

    def sometimes(chance=0.3):
        return dice.random() < chance

    asynchronous, connector, window = sometimes(0.5), sometimes(), sometimes(0.2)
    engine = {
        "async_scheduling": asynchronous,
        "max_model_len": 96,
        "num_gpu_blocks_override": dice.choice(
            [64] if connector and not risky else [16, 20, 64] if window else [8, 12, 64]
        ),
        "max_num_batched_tokens": dice.choice([16, 24, 96]),
        "max_num_seqs": dice.choice([2, 4, 8]),
        "enable_prefix_caching": sometimes(0.8),
        "scheduling_policy": "priority" if risky and sometimes() else "fcfs",
    }
    drafts = dice.randint(1, 3) if sometimes() else 0
    # The V1 runner loses track of async drafts: see drafts-rejected-twice and placeholder-after-a-pause in cases/.
    steady = asynchronous and drafts and not risky and Version(release) < Version("0.34")
    if steady and connector:  # else a loaded request may sit out a step behind another's prefill
        engine["max_num_batched_tokens"] = 96 * engine["max_num_seqs"]
    lines = [f"{key} = {json.dumps(value)}" for key, value in engine.items()]
    if drafts:
        method = 'method="draft_model"' if asynchronous else 'method="ngram", prompt_lookup_max=2'
        lines.append(f"speculative_config = {{{method}, num_speculative_tokens={drafts}}}")
    model = [f"wrong_draft_every = {dice.randint(2, 5)}"] + ["sliding_window = 24"] * (window and not connector)
    model += [f"reorder_batch_threshold = {dice.randint(1, 4)}"] * sometimes() + ["kernel_block_size = 8"] * sometimes()
    ids, sessions, script = [], [], []

    def submit():
        ids.append(f"r{len(ids)}")
        start, extra = dice.choice([100, 100, 200]), ""
        prompt = f"{start}-{start + dice.randint(0, 48)} {dice.randint(3, 9)}"
        if connector:
            extra += f", kv_load={dice.choice([0, 16, 32])}, kv_lookup_delay={dice.choice([0, 0, 3])}"
            extra += ", kv_save=true" * (risky and sometimes())
        if risky and sometimes(0.2):
            sessions.append(ids[-1])
            extra += ", resumable=true"
        elif sometimes(0.15):
            extra += f', grammar_delay={dice.randint(0, 3)}, sampling={{structured_outputs={{regex="[a-f]{{4,9}}"}}}}'
        extra = f"max_tokens={dice.randint(1, 30)}, priority={dice.randint(0, 2)}{extra}"
        return f'{{do="submit", id="{ids[-1]}", prompt="{prompt}", {extra}}}'

    def action():
        if sessions and sometimes():
            return f'{{do="update", id="{dice.choice(sessions)}", prompt="50-{dice.randint(50, 55)}", max_tokens=30}}'
        return f'{{do="abort", id="{dice.choice(ids)}"}}' if ids and sometimes() else submit()

    script.append(submit())
    for _ in range(dice.randint(3, 14)):
        if sometimes(0.5):
            script.append(action())
        elif sometimes(0.1) and not steady:
            script += ['{do="call", method="pause_scheduler", args=["keep", false]}', '{do="step", times=2}']
            script.append('{do="call", method="resume_scheduler"}')
        elif risky and sometimes(0.1):
            script.append('{do="call", method="reset_prefix_cache", args=[true]}')
        else:
            during = ", ".join(action() for _ in range(dice.choice([0, 0, 1, 3])))
            times, ready = dice.randint(1, 6), json.dumps(sometimes() and not steady)
            script.append(f'{{do="step", times={times}, ready={ready}, during=[{during}]}}')
    return "\n".join(
        [f'vllm = "{release}"', "script = [", ",\n".join(script), "]", "[engine]", *lines, "[model]", *model]
    )


def problem_with(session, text, folder, comment_patch, *, risky=False, worker=True):
    """A run must be clean, replay exactly from its trace, and go the same way under the guided driver."""
    path = folder / "scenario.toml"
    path.write_text(text)
    result = session.replay(path, output=folder / "trace", worker=worker)
    if result.outcome == "unknown" or (result.outcome == "failed" and not risky):
        return f"{result.reason} {result.failure and result.failure.message}"
    if comment_patch is None:
        return None
    again = session.replay(folder / "trace", worker=worker)
    # Of a batch that never landed the drafts are unknown, so after a crash only the first finding must agree.
    compared = slice(1 if result.failure and result.failure.kind == "exception" else None)
    if not again.exact or again.findings[compared] != result.findings[compared]:
        return f"exact: {again.reason}"
    guided = session.replay(folder / "trace", patches=[comment_patch], worker=worker)
    # Draining a session that the recording left open may run into one of vLLM's own bugs.
    past_the_end = risky and guided.failure is not None and guided.failure.step > result.steps
    # Once a request has been given two tokens for one position, no answer by position fits both.
    corrupted = bool(result.findings) and (guided.diverged_at or 0) >= result.findings[0].step
    if not (guided.exact or corrupted) or (guided.outcome != result.outcome and not past_the_end):
        return f"guided: {guided.reason} {guided.divergence}"
    return None


def problem_from_checkpoints(session, text, folder):
    """A clean run must stay clean and exact from its checkpoints, and once it is redacted."""
    (folder / "scenario.toml").write_text(text)
    result = session.replay(folder / "scenario.toml", output=folder / "trace", checkpoint_every=4)
    if result.outcome != "clean":
        return result.reason if result.outcome == "unknown" else None
    checkpoints = vllm_trace.summarize(vllm_trace.open_trace(folder / "trace")).checkpoints
    if result.steps > 12 and not checkpoints:
        return f"no checkpoint was taken: {result.warnings}"
    for step in checkpoints[:3]:
        later = session.replay(folder / "trace", from_step=step, worker=result.worker)
        if (later.outcome, later.first_step) != ("clean", step):
            return f"from step {step}: {later.reason} {later.failure and later.failure.message}"
    done = session.redact(folder / "trace", folder / "redacted")
    return None if done.proven and done.redacted.worker == result.worker else f"{done.reason} {done.redacted.warnings}"


def comment_patch(folder, release):
    return make_patch(folder, release, SCHEDULER, ("\nclass Scheduler(", "\n# Only a comment.\nclass Scheduler("))
