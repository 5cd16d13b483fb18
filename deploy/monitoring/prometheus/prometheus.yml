global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: specserve  # the rules and the dashboard look for this name
    static_configs:
      - targets: ["specserve:8002"]  # in docker-compose.yml, whichever of cpu and gpu runs
