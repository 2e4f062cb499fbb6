# One job for each fleet. List every relay, at the address that its --metrics names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: beer
    static_configs:
      - targets: ["127.0.0.1:9480"]
