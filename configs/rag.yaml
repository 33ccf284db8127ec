# serve run configs/rag.yaml
# A chat model, an embedder and a reranker behind one address, on a CPU.
# llama.yaml explains the variables.
http_options:
  host: 127.0.0.1
  port: 8000

controller_options:
  runtime_env:
    env_vars: &serve_settings
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "3"
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.3"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
      RAY_SERVE_STOP_FAILED_ROLLING_UPDATES: "0"
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "2"
      RAY_worker_niceness: "0"
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: tailrace.serve.hook.install

applications:
  - name: rag
    import_path: tailrace.serve:build_app
    runtime_env:
      env_vars: *serve_settings
    args:
      device: cpu # Each model inherits the keys beside the list.
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
        - model: sentence-transformers/all-MiniLM-L6-v2
          standby_ranks: false
        - model: cross-encoder/ms-marco-MiniLM-L6-v2
          standby_ranks: false
