# BATON_CLUSTER_TOKEN=$(openssl rand -hex 32) docker compose --file deploy/compose.yaml up --build
name: baton

x-environment: &environment
  BATON_CLUSTER_TOKEN: ${BATON_CLUSTER_TOKEN:?give it a secret, such as from openssl rand -hex 32}
  BATON_MODEL:
  HF_TOKEN:

x-baton: &baton
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args: [EXTRA_INDEX_URL]
  environment: *environment
  volumes: [home:/home/baton]  # one download, and one copy of the packed weights in memory
  restart: unless-stopped
  stop_grace_period: 40s  # above --drain-timeout and --shutdown-timeout

x-node: &node
  <<: *baton
  depends_on: [master]
  environment:
    <<: *environment
    BATON_MASTER: http://master:8000
    BATON_PROBE_LISTEN: 127.0.0.1:8081
    BATON_KV_MEMORY_FRACTION: "0.25"  # the nodes do not see each other's pools
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8081/health')"]
    start_period: 10m

services:
  master:
    <<: *baton
    command: [master, --host=0.0.0.0]
    environment:
      <<: *environment
      BATON_API_KEY:
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 10m

  prefill:
    <<: *node
    command: [prefill, --advertise=prefill]

  decode:
    <<: *node
    command: [decode, --advertise=decode]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
    volumes:
      - ./compose/grafana-datasource.yml:/etc/grafana/provisioning/datasources/baton.yml:ro
      - ./compose/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/baton.yml:ro
      - ./grafana:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  home:
  metrics:
