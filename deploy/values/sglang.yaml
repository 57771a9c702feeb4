# SGLang, with one NVIDIA GPU for each pod. sglang-split.yaml adds prefill workers.
sidecar:
  enabled: false
workers:
  enabled: true
  model: Qwen/Qwen3-8B
  image: docker.io/lmsysorg/sglang:v1.0.1
  command: [python3, -m, sglang.launch_server, --model-path]
  # The picker reads the load from the metrics, and learns the size of each cache from the cached tokens in replies.
  args: [--enable-metrics, --enable-cache-report]
  podLabels: {llm-d.ai/engine-type: sglang}
  # Its /health generates a token.
  healthPath: /ready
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
