"""Code from outside vLLM: a scheduler of one's own, with a bug."""

from vllm.v1.core.sched.scheduler import Scheduler


class Careless(Scheduler):
    def schedule(self, *args, **kwargs):
        if len(self.running) > 1:
            raise RuntimeError("two requests run at once")
        return super().schedule(*args, **kwargs)
