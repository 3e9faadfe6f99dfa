# Every rule takes a rate before it sums, so that a process that restarts resets only its own series.
groups:
  - name: baton-recording
    rules:
      - record: instance:baton_time_to_first_token_seconds:p90_5m
        expr: histogram_quantile(0.9, sum by (job, instance, le) (rate(baton_time_to_first_token_seconds_bucket[5m])))
      - record: instance:baton_inter_token_latency_seconds:p90_5m
        expr: histogram_quantile(0.9, sum by (job, instance, le) (rate(baton_inter_token_latency_seconds_bucket[5m])))
      - record: instance:baton_generation_tokens:rate5m
        expr: sum by (job, instance) (rate(baton_generation_tokens_total[5m]))
      - record: instance:baton_errors_per_request:ratio_rate5m
        expr: |
          sum by (job, instance) (rate(baton_requests_total{outcome="error"}[5m]))
          / sum by (job, instance) (rate(baton_requests_total[5m]))
      - record: instance:baton_cached_per_prompt_token:ratio_rate5m
        expr: |
          sum by (job, instance) (rate(baton_cached_tokens_total[5m]))
          / sum by (job, instance) (rate(baton_prompt_tokens_total[5m]))

  - name: baton-alerts
    rules:
      - alert: BatonDown
        expr: up{job="baton"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot be scraped: it is down, or the metrics key is wrong."}
      - alert: BatonUnhealthy
        expr: baton_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot serve requests. /health says why."}
      - alert: BatonRequestsFailing
        expr: instance:baton_errors_per_request:ratio_rate5m > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests fail."}
      - alert: BatonWorkerMissing
        expr: sum by (job, instance, role) (baton_workers{state=~"connecting|lost|refused"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A {{ $labels.role }} worker has not come back. `baton status` says why."}
      - alert: BatonWorkerRestarting
        expr: sum by (job, instance, worker) (increase(baton_worker_restarts_total[15m])) > 3
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.worker }} keeps restarting. `baton status` shows its last exit."}
      - alert: BatonSlowFirstToken
        expr: instance:baton_time_to_first_token_seconds:p90_5m > 2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A tenth of requests wait over 2 s for their first token. Add context workers."}
      - alert: BatonSlowTokens
        expr: instance:baton_inter_token_latency_seconds:p90_5m > 0.2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A tenth of the gaps between tokens are over 200 ms. Add generation workers."}
      - alert: BatonPreempting
        expr: sum by (job, instance, worker) (rate(baton_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The pool of {{ $labels.worker }} is too small for its load, so work is computed twice."}
