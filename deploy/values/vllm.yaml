# vLLM, with one NVIDIA GPU for each pod. vllm-split.yaml adds prefill workers.
sidecar:
  enabled: false
workers:
  enabled: true
  model: Qwen/Qwen3-8B
  image: docker.io/vllm/vllm-openai:v0.32.0
  command: [vllm, serve]
  args:
    # The picker learns the size of each cache from the cached tokens that replies report.
    - --enable-prompt-tokens-details
    - --disable-access-log-for-endpoints=/health,/metrics,/v1/models
    # Without it, SIGTERM aborts the requests in flight. It is less than terminationGracePeriodSeconds.
    - --shutdown-timeout=110
  # For a gated model: kubectl create secret generic huggingface --from-literal=token=…
  env:
    - {name: HF_HOME, value: /models}
    - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: huggingface, key: token, optional: true}}}
  resources:
    requests: {cpu: 4, memory: 32Gi}
    limits: {nvidia.com/gpu: 1}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  sharedMemory: 16Gi
  # A persistentVolumeClaim here saves each new pod the download.
  volumes: [{name: models, emptyDir: {}}]
  volumeMounts: [{name: models, mountPath: /models}]
