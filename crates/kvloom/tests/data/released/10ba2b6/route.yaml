workers: [http://127.0.0.1:8001, http://127.0.0.1:8002]
prefill: []
policy: lmetric
kv-connector: nixlv2
max-queue-time: 5s
api-key: [first, second]
