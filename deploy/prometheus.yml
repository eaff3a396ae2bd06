# Scraping Splice. List every server, not their load balancer: each has its own latencies and counts.
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: splice
    # scheme: https
    authorization:
      credentials_file: splice-token  # from `splice token create prometheus --role monitor`
    static_configs:
      - targets: ["127.0.0.1:7470"]
