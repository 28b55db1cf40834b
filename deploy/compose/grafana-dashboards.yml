apiVersion: 1
providers:
  - name: Baton
    type: file
    options: {path: /etc/grafana/dashboards}
