# promtool test rules monitoring/alerts.test.yaml
rule_files: [alerts.yaml]

tests:
  - name: The router stops answering for a minute, and later for good
    interval: 1m
    input_series:
      - series: up{job="tailrace"}
        values: 1 0 1 1 0x9
      - series: up{job="other"}
        values: 1x12
    alert_rule_test:
      - {alertname: TailraceDown, eval_time: 2m, exp_alerts: []}
      - alertname: TailraceDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: tailrace}
            exp_annotations:
              summary: The router of tailrace does not answer.
              description: Read the router's log, and the application's status in Ray Serve.

  - name: A model loses its last group, and another is idle
    interval: 1m
    input_series:
      - series: tailrace_healthy_groups{job="tailrace", model_name="m"}
        values: 2 1 1 1 0x5
      - series: tailrace_healthy_groups{job="tailrace", model_name="idle"}
        values: 0x9
      - series: tailrace_model_idle{job="tailrace", model_name="idle"}
        values: 1x9
    alert_rule_test:
      - {alertname: TailraceNoHealthyGroups, eval_time: 4m, exp_alerts: []}
      - alertname: TailraceNoHealthyGroups
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: tailrace, model_name: m}
            exp_annotations:
              summary: No worker group serves m.
              description: Run `tailrace status`, and look for groups that wait for GPUs or fail to load.

  - name: One cluster fails, beside a far busier one of the same model
    interval: 1m
    input_series:
      - series: tailrace_http_responses_total{job="tailrace", namespace="a", model_name="m", route="/v1/completions", status="503"}
        values: 0+10x15
      - series: tailrace_http_responses_total{job="tailrace", namespace="b", model_name="m", route="/v1/completions", status="200"}
        values: 0+10000x15
    alert_rule_test:
      - alertname: TailraceServerErrors
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: tailrace, namespace: a, model_name: m}
            exp_annotations:
              summary: 100% of the calls to m get a 5xx status.
              description: A 503 means overload or no healthy group. For a 500, read the router's log.

  - name: One group restarts a third time, while another restarted once
    interval: 1m
    input_series:
      - series: tailrace_group_restarts_total{job="tailrace", model_name="m", engine="0"}
        values: 0x30 1x15
      - series: tailrace_group_restarts_total{job="tailrace", model_name="m", engine="1"}
        values: 0x30 1x3 2x3 3x7
    alert_rule_test:
      - {alertname: TailraceGroupRestarting, eval_time: 38m, exp_alerts: []}
      - alertname: TailraceGroupRestarting
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: tailrace, model_name: m, engine: '1'}
            exp_annotations:
              summary: Group 1 of m keeps restarting.
              description: Look for a faulty GPU or a lack of memory on its nodes.

  - name: A tenth of the API calls fail; refusals and health checks do not count
    interval: 1m
    input_series:
      - series: tailrace_http_responses_total{job="tailrace", model_name="m", route="/v1/completions", status="200"}
        values: 0+60x30
      - series: tailrace_http_responses_total{job="tailrace", model_name="m", route="/v1/completions", status="400"}
        values: 0+30x30
      - series: tailrace_http_responses_total{job="tailrace", model_name="m", route="/v1/completions", status="503"}
        values: 0x15 10+10x14
      - series: tailrace_http_responses_total{job="tailrace", model_name="m", route="/health", status="503"}
        values: 0+100x30
    alert_rule_test:
      - {alertname: TailraceServerErrors, eval_time: 15m, exp_alerts: []}
      - alertname: TailraceServerErrors
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: tailrace, model_name: m}
            exp_annotations:
              summary: 10% of the calls to m get a 5xx status.
              description: A 503 means overload or no healthy group. For a 500, read the router's log.

  - name: A tenth of the outputs end in errors; aborts do not count
    interval: 1m
    input_series:
      - series: vllm:request_success_total{job="tailrace", model_name="m", engine="0", finished_reason="stop"}
        values: 0+60x30
      - series: vllm:request_success_total{job="tailrace", model_name="m", engine="0", finished_reason="abort"}
        values: 0+30x30
      - series: vllm:request_success_total{job="tailrace", model_name="m", engine="1", finished_reason="error"}
        values: 0x15 10+10x14
    alert_rule_test:
      - {alertname: TailraceGenerationFailing, eval_time: 15m, exp_alerts: []}
      - alertname: TailraceGenerationFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: tailrace, model_name: m}
            exp_annotations:
              summary: 10% of the outputs of m end in an error.
              description: Read the router's log for the cause.

  - name: A burst of rejections passes, and then they last
    interval: 1m
    input_series:
      - series: tailrace_rejected_requests_total{job="tailrace", model_name="m", reason="queue_full"}
        values: 0x3 50x11 60+10x10
    alert_rule_test:
      - {alertname: TailraceRejectingRequests, eval_time: 9m, exp_alerts: []}
      - alertname: TailraceRejectingRequests
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, job: tailrace, model_name: m, reason: queue_full}
            exp_annotations:
              summary: 'm keeps rejecting requests: queue_full.'
              description: For a full or slow queue, add groups. For retries, find out why groups are lost.

  - name: First tokens become slow; a slow vLLM server is not ours
    interval: 1m
    input_series:
      - series: vllm:time_to_first_token_seconds_bucket{job="tailrace", model_name="m", le="10.0"}
        values: 0+100x15 1580+80x19
      - series: vllm:time_to_first_token_seconds_bucket{job="tailrace", model_name="m", le="20.0"}
        values: 0+100x35
      - series: vllm:time_to_first_token_seconds_bucket{job="tailrace", model_name="m", le="+Inf"}
        values: 0+100x35
      - series: vllm:time_to_first_token_seconds_bucket{job="vllm", model_name="m", le="20.0"}
        values: 0+100x35
      - series: vllm:time_to_first_token_seconds_bucket{job="vllm", model_name="m", le="+Inf"}
        values: 0+100x35
    alert_rule_test:
      - {alertname: TailraceSlowFirstToken, eval_time: 15m, exp_alerts: []}
      - alertname: TailraceSlowFirstToken
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: tailrace, model_name: m}
            exp_annotations:
              summary: One in twenty requests to m waits over 10 s for its first token.
              description: If the time is spent in the queue, add groups.

  - name: Preemptions go from rare to every other request
    interval: 1m
    input_series:
      - series: vllm:request_success_total{job="tailrace", model_name="m", engine="0", finished_reason="stop"}
        values: 0+100x35
      - series: vllm:num_preemptions_total{job="tailrace", model_name="m", engine="0"}
        values: 0+2x15 80+50x19
    alert_rule_test:
      - {alertname: TailraceCacheThrashing, eval_time: 15m, exp_alerts: []}
      - alertname: TailraceCacheThrashing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: tailrace, model_name: m}
            exp_annotations:
              summary: m often preempts requests, and computes them again.
              description: Give the KV cache more memory, lower max_num_seqs, or add groups.

  - name: One model's job stops advancing, while another model has nothing to do
    interval: 1m
    input_series:
      - series: tailrace_batch_requests{job="tailrace", model_name="m", state="pending"}
        values: 900-10x25 650x35
      - series: tailrace_batch_finished_requests_total{job="tailrace", model_name="m", outcome="completed"}
        values: 0+10x25 250x35
      - series: tailrace_batch_requests{job="tailrace", model_name="idle", state="pending"}
        values: 0x61
      - series: tailrace_batch_finished_requests_total{job="tailrace", model_name="idle", outcome="completed"}
        values: 0x61
    alert_rule_test:
      - {alertname: TailraceBatchStalled, eval_time: 30m, exp_alerts: []}
      - alertname: TailraceBatchStalled
        eval_time: 58m
        exp_alerts:
          - exp_labels: {severity: warning, job: tailrace, model_name: m}
            exp_annotations:
              summary: Batch jobs on m make no progress.
              description: Live traffic goes first and may leave no room. Check the space in data_dir too.
