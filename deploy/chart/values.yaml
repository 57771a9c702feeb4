# The Dockerfile's last stage, pushed to a registry of yours.
image: kvloom:0.1.0
# For every pod, such as [{name: registry}].
imagePullSecrets: []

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

# What an inference gateway needs beside the pool.
gateway:
  # `istio` adds the DestinationRule by which it reaches the picker over TLS. `gke` adds the pool's two policies.
  provider: ""
  # The longest reply that GKE lets through.
  timeoutSeconds: 3600

picker:
  # With `sharedState`, all are active. Without it, one is elected and the others stand by.
  replicas: 1
  # An EndpointPickerConfig, less its apiVersion and kind. Empty is kvloom's own policy.
  config: {}
  # More flags of `kvloom epp`, such as `emit-endpoint-scores: true`.
  flags: {}
  # Whether /metrics needs a bearer token. That takes a ClusterRole, to review tokens.
  metricsAuth: true
  resources:
    requests: {cpu: 500m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# A Valkey or Redis through which the pickers act as one.
sharedState:
  enabled: false
  # A Secret whose key `url` is the address of a store of yours, such as rediss://:PASSWORD@HOST:6379. Empty runs the Valkey below.
  existingSecret: ""
  # A Secret whose key `ca.crt` is the authority of that store's certificate, if it is a private one.
  caSecret: ""
  valkey:
    image: valkey/valkey:9
    # Empty is a random one, which upgrades keep. Give one if the chart is rendered with no cluster, as Argo CD does.
    password: ""
    maxMemory: 1gb
    resources:
      requests: {cpu: 100m, memory: 256Mi}
    nodeSelector: {}
    tolerations: []
    affinity: {}

# An Envoy beside each picker, for a cluster that has no inference gateway. It serves port 80 of the picker's Service.
proxy:
  enabled: false
  image: envoyproxy/envoy:distroless-v1.40.2
  resources: {}

workers:
  enabled: false
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  # Empty is `image`. ../values/ has files to start from for vLLM and SGLang.
  image: ""
  # The model, --host and --port follow it, and then `args`.
  command: [kvloom, engine]
  args: []
  env: []
  resources: {}
  # The size of /dev/shm, such as 16Gi, through which an engine's processes talk. Empty leaves the runtime's 64 MB.
  sharedMemory: ""
  # For the model cache, for example.
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  # The engine's container's.
  securityContext: {}
  lifecycle: {}
  # What the startup, readiness and liveness probes ask for.
  healthPath: /health
  # How long an engine may take to download and load its model before it is restarted.
  maxStartupSeconds: 1800
  # What differs for one role: any other key of `workers`, but for `enabled` and `replicas`. A role's args, env, volumes,
  # volumeMounts and tolerations follow the common ones, its maps are merged with them, and the rest replace them.
  roles:
    decode: {}
    prefill: {}
  # With `autoscaling`, the fewest of each role.
  replicas:
    decode: 2
    prefill: 0
  # The time for a pod that is deleted to finish its requests and hand its cache over. A kvloom engine gets 5 s less as
  # its --shutdown-timeout, unless `args` has one.
  terminationGracePeriodSeconds: 120

# Sizes each role of the workers above by the picker's kvloom_router_workers_needed. Prometheus must scrape the picker.
autoscaling:
  enabled: false
  # HorizontalPodAutoscaler needs an adapter for external metrics. ScaledObject needs KEDA.
  kind: HorizontalPodAutoscaler
  maxReplicas:
    decode: 16
    prefill: 16
  # The share of requests that should have their first token, and each later one, within so many seconds.
  attainment: 0.9
  ttftTarget: 5
  tpotTarget: 0.1
  # From a pod's creation until it is ready.
  startupSeconds: 120
  # An HPA's `behavior`.
  behavior:
    scaleDown: {stabilizationWindowSeconds: 60}
  # The labels that Prometheus gives this picker's series. Empty is a ServiceMonitor's `namespace` and `service`.
  metricLabels: {}
  # Where KEDA asks, such as http://prometheus.monitoring:9090.
  prometheus: ""
  # Has the picker annotate each worker's pod with the worth of its cache, so that the cheapest is removed first. That
  # lets the picker patch every pod of the namespace. It works with any autoscaler, also if `enabled` is false.
  deletionCost:
    enabled: false
    interval: 30s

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
  nodeSelector: {}
  tolerations: []
  affinity: {}
