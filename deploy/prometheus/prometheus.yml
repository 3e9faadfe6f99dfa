global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [rules.yml]

scrape_configs:
  - job_name: baton
    # One target for each cluster, however many orchestrators it has: any of them answers for all.
    static_configs:
      - targets: ["localhost:8000"]
    # A server with keys needs BATON_METRICS_KEY, in a file that only Prometheus can read:
    # authorization: {credentials_file: metrics_key}
