//! The last lines of each command's `--help`.

pub(crate) const KVLOOM: &str = "Examples:
  kvloom serve
  kvloom chat
  kvloom route http://gpu-1:8000 http://gpu-2:8000";

pub(crate) const SERVE: &str = "Examples:
  kvloom serve
  kvloom serve Qwen/Qwen3-0.6B --quantization int8
  kvloom serve --prefill 1 --decode 2";

pub(crate) const ENGINE: &str = "Examples:
  kvloom engine --port 8001 --threads 4
  kvloom engine ./my-model --kv-cache-dir ./kv";

pub(crate) const ROUTE: &str = "Examples:
  kvloom route http://gpu-1:8000 http://gpu-2:8000
  kvloom route http://decode:8000 --prefill http://prefill:8000
  kvloom route --config router.yaml";

pub(crate) const SIDECAR: &str = "Example:
  kvloom sidecar --port 8000 --vllm-port 8200 --kv-connector nixlv2 --secure-proxy=false";

pub(crate) const COORDINATOR: &str = "Example:
  kvloom coordinator --config coordinator.yaml";

pub(crate) const EPP: &str = "Examples:
  kvloom epp --pool-name chat --pool-namespace default
  kvloom epp --pool-name chat --config-file picker.yaml";

pub(crate) const CHECK: &str = "Example:
  kvloom check picker.yaml";

pub(crate) const CHAT: &str = "Example:
  kvloom chat";

pub(crate) const COMPARE: &str = "Example:
  kvloom compare cases.jsonl --policies auto,none";

pub(crate) const BENCH: &str = "Examples:
  kvloom bench http://127.0.0.1:8000 --workload multi-turn --rate 2
  kvloom bench --concurrency 8 --requests 200 --html report.html
  kvloom bench http://gpu-1:8000 --calibrate speeds.json";

pub(crate) const SIMULATE: &str = "Examples:
  kvloom simulate trace.jsonl --workers 8 --policy all
  kvloom simulate trace.jsonl --plan --ttft-target 4 --calibration speeds.json
  kvloom simulate --workload multi-turn --rate 40 --requests 10000 --workers 2,4
  kvloom simulate trace.jsonl --swing 5 --autoscale kvloom,queue=0.5";

pub(crate) const COMPLETIONS: &str = "Examples:
  kvloom completions bash > ~/.local/share/bash-completion/completions/kvloom
  kvloom completions fish > ~/.config/fish/completions/kvloom.fish";
