{{/* The same as in configs/llama.yaml, which explains them. */}}
{{- define "tailrace.serveSettings" -}}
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
{{- end }}

{{- define "tailrace.serveConfig" -}}
proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8000
controller_options:
  runtime_env:
    env_vars:
      {{- include "tailrace.serveSettings" . | nindent 6 }}
applications:
  - name: tailrace
    import_path: tailrace.serve:build_app
    runtime_env:
      env_vars:
        {{- include "tailrace.serveSettings" . | nindent 8 }}
    args:
      drain_timeout_s: {{ .Values.drainSeconds }}
      data_dir: /data
      {{- toYaml (merge (deepCopy .Values.args) (dict "num_routers" (include "tailrace.routers" . | int))) | nindent 6 }}
      {{- $models := include "tailrace.models" . | fromYamlArray }}
      {{- if .Values.model }}
      {{- include "tailrace.modelArgs" (first $models) | nindent 6 }}
      {{- $models = rest $models }}
      {{- end }}
      {{- with $models }}
      models:
        {{- range . }}
        - {{ include "tailrace.modelArgs" . | nindent 10 | trim }}
          {{- with .args }}
          {{- toYaml . | nindent 10 }}
          {{- end }}
        {{- end }}
      {{- end }}
    {{- if and (eq .Values.device "cpu") (not .Values.models) }}
    {{- /* A stage that asks for no GPU must claim its pod's cores, or all would share one pod. */}}
    deployments:
      - name: WorkerGroup
        placement_group_bundles:
          {{- range until (int .Values.pipelineParallelSize) }}
          - CPU: {{ $.Values.worker.cpus }}
          {{- end }}
    {{- end }}
{{- end }}
