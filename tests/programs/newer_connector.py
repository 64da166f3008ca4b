"""A connector that uses what only newer releases offer."""

from house_connector import HouseConnector
from vllm.v1.metrics.cache_hit_source import CacheHitSource


class NewerConnector(HouseConnector):
    _cache_hit_source = CacheHitSource.P2P
    knows_urgency = True

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if request.request_id == "junction":
            request.shared_prefix_boundary = 32
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def is_urgent(self, request):
        """Only standalone/next_release.py asks this."""
        return request.request_id == "urgent"
