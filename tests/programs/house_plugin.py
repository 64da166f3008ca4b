"""Code from outside vLLM: a plugin that replaces one of the scheduler's methods."""

import functools

from vllm.v1.core.sched.scheduler import Scheduler

original = Scheduler.add_request


@functools.wraps(original)
def add_newest_first(self, request):
    original(self, request)
    self.waiting.prepend_request(self.waiting.pop())


Scheduler.add_request = add_newest_first
