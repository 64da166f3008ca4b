"""Set-ups of real deployments that the recorder once got wrong. Each named one becomes a stream of the trace."""

import os
import sys
from unittest.mock import patch

from bare_core import build  # isort: skip
from stories import two_requests  # isort: skip

from vllm.config import VllmConfig

WATERMARK_KEY = 8_675_309_421


def adjusted(change):
    """Change the config once vLLM has checked it against the platform, which has no device here."""
    check = VllmConfig.__post_init__

    def check_and_change(config):
        check(config)
        change(config)

    return patch.object(VllmConfig, "__post_init__", check_and_change)


def credentials():
    from vllm.config.watermarking import WatermarkConfig

    def change(config):
        config.watermark_config = WatermarkConfig(key=WATERMARK_KEY)
        config.parallel_config.ray_runtime_env = {
            "env_vars": {"MLFLOW_TRACKING_TOKEN": "in-clear", "DB_PASS": "in-clear", "ANYTHING": "in-clear"},
            "pip": {"pip_install_options": ["--header=in-clear"]},
        }
        config.additional_config = {"buffer_size": 4096, "account": {"pin": WATERMARK_KEY}}

    with adjusted(change), patch.dict(os.environ, {"VLLM_HOUSE_LOGIN": "in-clear"}):
        two_requests(build())


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
