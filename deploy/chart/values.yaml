# The Dockerfile's last stage, pushed to a registry of yours.
image: kvloom:0.1.0

pool:
  # The InferencePool is named after the release unless this says otherwise.
  name: ""
  # False to follow one that exists.
  create: true
  # Its pods' labels. Empty is `app: RELEASE`, which the workers below have.
  matchLabels: {}
  targetPorts: [8000]
  # FailOpen lets a gateway route by itself while the picker is away.
  failureMode: FailClose

picker:
  # With more than one, a leader is elected.
  replicas: 1
  # An EndpointPickerConfig, less its apiVersion and kind. Empty is kvloom's own policy.
  config: {}
  # More flags of `kvloom epp`, such as `emit-endpoint-scores: true`.
  flags: {}
  # Whether /metrics needs a bearer token. That takes a ClusterRole, to review tokens.
  metricsAuth: true
  resources:
    requests: {cpu: 500m, memory: 256Mi}

# An Envoy beside each picker, for a cluster that has no inference gateway. It serves port 80 of the picker's Service.
proxy:
  enabled: false
  image: envoyproxy/envoy:distroless-v1.40.2
  resources: {}

workers:
  enabled: false
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  # Empty is `image`. For vLLM, give its image and `command: [vllm, serve]`.
  image: ""
  command: [kvloom, engine]
  args: []
  env: []
  resources: {}
  replicas:
    decode: 2
    prefill: 0

# Beside each decode worker, to run the stages that the picker names.
sidecar:
  enabled: true
  # Call only the pool's own pods.
  allowlist: true
  flags: {}
  resources: {}

# llm-d's other layout, in which clients call a coordinator that runs each stage through the gateway.
coordinator:
  enabled: false
  replicas: 1
  # Empty is the proxy above.
  gateway: ""
  pipeline:
    kv_connector: kv-nixl
    steps:
      - type: conditional-decode
      - type: prefill
      - type: decode
  resources: {}
