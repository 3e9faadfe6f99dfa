# promtool test rules rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: an orchestrator that restarts adds no tokens
    interval: 1m
    input_series:
      - {series: 'baton_generation_tokens_total{job="baton", instance="a", orchestrator="0"}', values: 60000+600x10}
      - {series: 'baton_generation_tokens_total{job="baton", instance="a", orchestrator="1"}', values: 60000+600x7 600+600x2}
      - {series: 'baton_prompt_tokens_total{job="baton", instance="a"}', values: 0+600x10}
      - {series: 'baton_cached_tokens_total{job="baton", instance="a", source="device"}', values: 0+240x10}
      - {series: 'baton_cached_tokens_total{job="baton", instance="a", source="peer"}', values: 0+60x10}
    promql_expr_test:
      - expr: sum(round(instance:baton_generation_tokens:rate5m))
        eval_time: 9m
        exp_samples: [{labels: "{}", value: 20}]
      - expr: sum(round(100 * instance:baton_cached_per_prompt_token:ratio_rate5m))
        eval_time: 9m
        exp_samples: [{labels: "{}", value: 50}]

  - name: a cluster that is well, through a restart and a busy minute, raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="a"}', values: 1x30}
      - {series: 'baton_healthy{job="baton", instance="a"}', values: 1x10 0 1x18}
      - {series: 'baton_workers{job="baton", instance="a", role="context", state="lost"}', values: 0x10 1 1 0x17}
      - {series: 'baton_worker_restarts_total{job="baton", instance="a", worker="context-0"}', values: 0x12 1x17}
      - {series: 'baton_preemptions_total{job="baton", instance="a", worker="generation-0"}', values: 0x10 500x19}
      - {series: 'baton_requests_total{job="baton", instance="a", outcome="success"}', values: 0+100x30}
      - {series: 'baton_requests_total{job="baton", instance="a", outcome="rejected"}', values: 0+50x30}
      - {series: 'baton_requests_total{job="baton", instance="a", outcome="error"}', values: 0x30}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="baton", instance="a", le="1.0"}', values: 0+95x30}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="baton", instance="a", le="5.0"}', values: 0+100x30}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="baton", instance="a", le="+Inf"}', values: 0+100x30}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="baton", instance="b"}', values: 0x20}
      - {series: 'baton_healthy{job="baton", instance="a"}', values: 0x20}
      - {series: 'baton_workers{job="baton", instance="a", role="context", state="lost"}', values: 1x20}
      - {series: 'baton_worker_restarts_total{job="baton", instance="a", worker="context-0"}', values: 0+1x20}
      - {series: 'baton_preemptions_total{job="baton", instance="a", worker="generation-0"}', values: 0+60x20}
      - {series: 'baton_requests_total{job="baton", instance="a", outcome="success"}', values: 0+90x20}
      - {series: 'baton_requests_total{job="baton", instance="a", outcome="error"}', values: 0+10x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="baton", instance="a", le="2.0"}', values: 0+50x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="baton", instance="a", le="5.0"}', values: 0+100x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="baton", instance="a", le="+Inf"}', values: 0+100x20}
      - {series: 'baton_inter_token_latency_seconds_bucket{job="baton", instance="a", le="0.2"}', values: 0+50x20}
      - {series: 'baton_inter_token_latency_seconds_bucket{job="baton", instance="a", le="0.5"}', values: 0+100x20}
      - {series: 'baton_inter_token_latency_seconds_bucket{job="baton", instance="a", le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BatonDown"}', value: 1}
          - {labels: '{alertname="BatonUnhealthy"}', value: 1}
          - {labels: '{alertname="BatonRequestsFailing"}', value: 1}
          - {labels: '{alertname="BatonWorkerMissing"}', value: 1}
          - {labels: '{alertname="BatonWorkerRestarting"}', value: 1}
          - {labels: '{alertname="BatonSlowFirstToken"}', value: 1}
          - {labels: '{alertname="BatonSlowTokens"}', value: 1}
          - {labels: '{alertname="BatonPreempting"}', value: 1}
    alert_rule_test:
      - alertname: BatonRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: baton, instance: a}
            exp_annotations: {summary: 10% of requests fail.}
