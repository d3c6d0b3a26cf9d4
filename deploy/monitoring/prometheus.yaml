# Scrapes a daemon on this machine that was started with --tcp-metrics 127.0.0.1:7471.
global:
  scrape_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: kvdepot
    static_configs:
      - targets: ["127.0.0.1:7471"]
    # For one on another machine, as in config/monitored.yaml:
    # scheme: https
    # tls_config: { ca_file: ca.crt }
    # authorization: { credentials_file: tcp.token }
