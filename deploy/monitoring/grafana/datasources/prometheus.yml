apiVersion: 1
datasources:
  - name: Prometheus
    uid: specserve-prometheus  # the dashboard names it
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 5s  # the scrape interval, from which Grafana works out its rate interval
