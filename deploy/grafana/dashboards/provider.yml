apiVersion: 1
providers:
  - name: gausscore
    type: file
    options: { path: /etc/grafana/provisioning/dashboards }
