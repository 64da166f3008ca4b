"""Add to vLLM what a later release might: a connector method and a trait that the scheduler obeys, and two inputs."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

original = Scheduler.add_request


def add_request(self, request):
    original(self, request)
    if self.connector.knows_urgency and self.connector.is_urgent(request):
        self.waiting.remove_request(request)
        self.waiting.prepend_request(request)


def boost(self, request_id):
    self.scheduler.requests[request_id].priority = 0


KVConnectorBase_V1.knows_urgency = property(lambda self: False)
KVConnectorBase_V1.is_urgent = lambda self, request: False
Scheduler.add_request = add_request
SchedulerInterface.migrate = lambda self: None
EngineCore.boost = boost
