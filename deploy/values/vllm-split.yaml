# After vllm.yaml: prefill workers, whose KV the decode workers pull through NIXL.
sidecar:
  enabled: true
  flags: {kv-connector: nixlv2}
workers:
  replicas: {decode: 2, prefill: 2}
  roles:
    decode:
      args: ['--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}']
      env: &side-channel [{name: VLLM_NIXL_SIDE_CHANNEL_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
    prefill:
      args: ['--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_producer"}']
      env: *side-channel
