# Every selector names the job, so that vLLM servers, whose metrics have the same names, stay out.
# The chart puts the release's own job in its place.
groups:
  - name: tailrace
    rules:
      - alert: TailraceDown
        expr: up{job="tailrace"} == 0 or absent(up{job="tailrace"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The router of {{ $labels.job }} does not answer.
          description: Read the router's log, and the application's status in Ray Serve.

      - alert: TailraceNoHealthyGroups
        expr: tailrace_healthy_groups{job="tailrace"} == 0 unless tailrace_model_idle{job="tailrace"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker group serves {{ $labels.model_name }}.
          description: Run `tailrace status`, and look for groups that wait for GPUs or fail to load.

      - alert: TailraceGroupRestarting
        expr: increase(tailrace_group_restarts_total{job="tailrace"}[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.engine }} of {{ $labels.model_name }} keeps restarting.
          description: Look for a faulty GPU or a lack of memory on its nodes.

      - alert: TailraceServerErrors
        expr: |
          sum without (route, status) (rate(tailrace_http_responses_total{job="tailrace", route=~"/v1/.*", status=~"5.."}[5m]))
            / sum without (route, status) (rate(tailrace_http_responses_total{job="tailrace", route=~"/v1/.*"}[5m]))
            > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.model_name }} get a 5xx status."
          description: A 503 means overload or no healthy group. For a 500, read the router's log.

      # A stream that breaks has already sent its 200.
      - alert: TailraceGenerationFailing
        expr: |
          sum without (engine, finished_reason) (rate(vllm:request_success_total{job="tailrace", finished_reason="error"}[5m]))
            / sum without (engine, finished_reason) (rate(vllm:request_success_total{job="tailrace"}[5m]))
            > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the outputs of {{ $labels.model_name }} end in an error."
          description: Read the router's log for the cause.

      - alert: TailraceRejectingRequests
        expr: rate(tailrace_rejected_requests_total{job="tailrace"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} keeps rejecting requests: {{ $labels.reason }}."
          description: For a full or slow queue, add groups. For retries, find out why groups are lost.

      - alert: TailraceSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum without (engine) (rate(vllm:time_to_first_token_seconds_bucket{job="tailrace"}[5m])))
            > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One in twenty requests to {{ $labels.model_name }} waits over 10 s for its first token.
          description: If the time is spent in the queue, add groups.

      - alert: TailraceCacheThrashing
        expr: |
          sum without (engine) (rate(vllm:num_preemptions_total{job="tailrace"}[5m]))
            / sum without (engine, finished_reason) (rate(vllm:request_success_total{job="tailrace"}[5m]))
            > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} often preempts requests, and computes them again."
          description: Give the KV cache more memory, lower max_num_seqs, or add groups.

      - alert: TailraceBatchStalled
        expr: |
          sum without (state) (tailrace_batch_requests{job="tailrace", state="pending"}) > 0
            and sum without (outcome) (rate(tailrace_batch_finished_requests_total{job="tailrace"}[10m])) == 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Batch jobs on {{ $labels.model_name }} make no progress.
          description: Live traffic goes first and may leave no room. Check the space in data_dir too.
