"""The EngineCore methods that a trace or a scenario may name. No other name is ever called."""

DUMMY_BATCH = "execute_dummy_batch"
"""It bears only on the worker. A data-parallel rank's loop calls it at every idle turn, and that is not recorded."""

SCHEDULING_CALLS = (
    DUMMY_BATCH,
    *("pause_scheduler", "resume_scheduler", "pause_generation"),
    *("reset_prefix_cache", "reset_encoder_cache", "reset_mm_cache"),
    *("sleep", "wake_up", "release_kv_cache_memory", "set_weight_version", "checkpoint_prepare", "checkpoint_restore"),
)
"""Utility calls that bear on scheduling."""

PAUSE = "pause_scheduler"
PAUSING_CALLS = (PAUSE, "pause_generation", "sleep")
RESUME = "resume_scheduler"

POST_STEP = "post_step"
IDLE_CALLBACKS = "_notify_idle_state_callbacks"
SHUTDOWN_REQUESTED = "_handle_shutdown"
CHORES = (POST_STEP, IDLE_CALLBACKS, SHUTDOWN_REQUESTED)
"""What the loop around the engine does between steps."""
