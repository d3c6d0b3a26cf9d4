# vLLM's options for a decode instance: vllm serve MODEL --config decode.yaml
# docs/fleet.md explains them. Set VLLM_NIXL_SIDE_CHANNEL_HOST to the instance's own address.
port: 8200
kv-transfer-config:
  kv_connector: MultiConnector
  kv_role: kv_both
  kv_connector_extra_config:
    connectors:
      # The first that has tokens loads them, so what a prefill instance has computed comes first.
      - kv_connector: NixlConnector
        kv_role: kv_consumer
      - kv_connector: KvdepotConnector
        kv_connector_module_path: kvdepot.vllm.connector
        kv_role: kv_both
