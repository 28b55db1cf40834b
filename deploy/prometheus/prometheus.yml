global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each cluster, with a name that begins with "baton". List its masters; they report for the nodes.
  - job_name: baton
    static_configs:
      - targets: ["127.0.0.1:8000"]
