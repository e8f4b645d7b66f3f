# The server, Prometheus and Grafana. Tokens and the password come from .env; see docs/operations.md.
name: gausscore

services:
  gausscore:
    build: { context: .., target: cpu }
    image: gausscore:cpu
    environment:
      GAUSSCORE_QUERY_TOKEN: ${GAUSSCORE_QUERY_TOKEN:?put a token in .env}
      GAUSSCORE_ADMIN_TOKEN: ${GAUSSCORE_ADMIN_TOKEN:?put a token in .env}
    ports: ["127.0.0.1:50051:50051"]
    volumes: ["models:/models", "cache:/cache"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?put a password in .env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/gausscore.json
    ports: ["127.0.0.1:3000:3000"]
    volumes: ["./grafana:/etc/grafana/provisioning:ro", "grafana:/var/lib/grafana"]
    restart: unless-stopped

volumes: { models: {}, cache: {}, prometheus: {}, grafana: {} }
