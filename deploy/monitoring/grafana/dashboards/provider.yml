apiVersion: 1
providers:
  - name: specserve
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
