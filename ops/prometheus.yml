rule_files: [alerts.yml]

scrape_configs:
  - job_name: tenure # The alerts use this name.
    scrape_interval: 15s
    authorization:
      # From: tenure token create --role reader --all-tenants
      credentials_file: /etc/prometheus/tenure-token
    static_configs:
      - targets: ["127.0.0.1:8700"]
