"""Code from outside vLLM: a scheduler of one's own."""

from vllm.v1.core.sched.scheduler import Scheduler


class NewestFirst(Scheduler):
    def add_request(self, request):
        super().add_request(request)
        self.waiting.prepend_request(self.waiting.pop())
