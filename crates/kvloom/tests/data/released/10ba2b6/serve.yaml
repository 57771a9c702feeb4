model: HuggingFaceTB/SmolLM2-135M-Instruct
served_model_name: [small, smol]
workers: 2
kv-cache-memory: 512MiB
speculative-config: {method: ngram}
conversation-affinity: true
auto-spans: ""
