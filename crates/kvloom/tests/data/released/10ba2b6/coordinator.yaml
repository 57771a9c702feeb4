log_level: 2
server:
  {listen_addr: ":8080", read_timeout: 30s, write_timeout: 2m, shutdown_timeout: 25s, max_request_body_size: 64,
   secure_serving: false, cert_path: ""}
gateway: {address: "http://127.0.0.1:8081", max_idle_conns_per_host: 100, idle_conn_timeout: 90s, timeout: 60s}
pipeline:
  kv_connector: kv-nixl
  ec_connector: ec-nixl
  use_openai_format: true
  sglang_bootstrap_host: ""
  sglang_bootstrap_port: 8998
  steps:
  - type: replace-media-urls
    params:
      {download_timeout: 10s, max_concurrent_downloads: 10, max_multimodal_entries: 0, max_download_size: 10,
       allow_private_networks: false, allow_loopback: false, allowed_domains: []}
  - type: render
    params:
      {address: "http://127.0.0.1:8082", max_idle_conns_per_host: 100, idle_conn_timeout: 90s, timeout: 30s,
       max_total_tokens: 0, max_total_placeholder_tokens: 0}
  - type: conditional-decode
  - type: encode
    params: {ec_connector: ec-nixl, max_parallel: 8}
  - type: prefill
    params: {kv_connector: kv-nixl, use_openai_format: false}
  - type: decode
    params:
