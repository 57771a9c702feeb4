# After sglang.yaml: prefill workers, which send their KV to the decode workers through NIXL.
picker:
  # SGLang's decode workers cannot compute a prompt, so every request is split.
  config:
    plugins: [{type: kvloom-profile-handler, parameters: {minSplitTokens: 0}}]
sidecar:
  enabled: true
  flags: {kv-connector: sglang}
workers:
  replicas: {decode: 2, prefill: 2}
  roles:
    decode:
      args: [--disaggregation-mode=decode, --disaggregation-transfer-backend=nixl]
    prefill:
      args: [--disaggregation-mode=prefill, --disaggregation-transfer-backend=nixl]
