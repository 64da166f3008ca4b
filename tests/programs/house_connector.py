"""An asynchronous KV connector that does more than answer: it pins blocks, shortens prompts and edits reports."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


class Unwalkable(KVConnectorMetadata):
    def __getattribute__(self, name):
        if name != "__class__":
            raise AssertionError(f"the recorder looked into the connector's metadata: {name}")
        return Unwalkable


class HouseConnector(KVConnectorBase_V1):
    pool = None

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.asked, self.pinned, self.fails = set(), [], False

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if self.fails:
            raise ConnectionError("the store is gone")
        if request.request_id not in self.asked:
            self.asked.add(request.request_id)
            if request.request_id == "shortened":
                request.prompt_token_ids.pop()
                request._all_token_ids.pop()
                request.num_prompt_tokens -= 1
                request.max_tokens = 1
            return None, False
        return (32, True) if request.request_id.startswith("load") else (0, False)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if request.request_id == "pinned":
            self.pinned = list(blocks.blocks[0])
            self.pool.touch(self.pinned)

    def build_connector_meta(self, scheduler_output):
        return Unwalkable()

    def update_connector_output(self, connector_output):
        if "unpin" in (connector_output.finished_sending or ()):
            connector_output.finished_sending = connector_output.finished_sending - {"unpin"}
            self.pool.free_blocks(reversed(self.pinned))

    def request_finished(self, request, block_ids):
        return request.request_id.endswith("save"), None

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = None
