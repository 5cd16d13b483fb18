# docker compose up                                         the native runtime, on a CPU
# docker compose up cuda                                    the native runtime, on a GPU
# docker compose up gpu                                     builds TensorRT-LLM engines once, and serves them
# SPECSERVE_CONFIG=configs/NAME.yaml docker compose up ...  any of them, with another configuration
# docker compose --profile monitoring up                    the CPU service, with Prometheus and Grafana
# docker compose --profile loadtest up                      the CPU service, with locust's web page
# docker compose up gpu grafana locust                      both of those, with the GPU service
name: specserve

x-server: &server
  init: true
  # Without SPECSERVE_API_KEY anyone who reaches a port can generate, so they reach the host's loopback only.
  ports:
    - "127.0.0.1:8000:8000"
    - "127.0.0.1:8001:8001"
    - "127.0.0.1:8002:8002"
    - "127.0.0.1:9000:9000"  # OpenAI's API, if the file has `openai_port: 9000`
  networks:
    default:
      aliases: [specserve]  # by which Prometheus and locust find whichever server runs
  stop_grace_period: 45s  # shutdown_grace_seconds, and Triton's own exit

x-healthcheck: &healthcheck
  test:
    - CMD
    - python3
    - -c
    - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/v2/health/ready'); assert c.getresponse().status == 200
  interval: 10s
  timeout: 5s
  retries: 3

x-gpus: &gpus
  resources:
    reservations:
      devices:
        - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  cpu: &native
    <<: *server
    build:
      context: .
      dockerfile: deploy/Dockerfile.cpu
    environment:
      - HF_TOKEN
      - SPECSERVE_API_KEY
      - SPECSERVE_HOST_CONFIG=${SPECSERVE_CONFIG:-configs/default.yaml}  # see deploy/start.sh
    shm_size: 1gb
    volumes:
      - cache:/cache
      - ./configs:/etc/specserve/configs:ro
      - type: bind
        source: ${SPECSERVE_CONFIG:-configs/default.yaml}
        target: /etc/specserve/config.yaml
        read_only: true
        bind: {create_host_path: false}
    healthcheck:
      <<: *healthcheck
      start_period: 30m  # the first start downloads the models

  cuda:
    <<: *native
    profiles: [cuda]
    build:
      context: .
      dockerfile: deploy/Dockerfile.cuda
    deploy: *gpus

  gpu:
    <<: *server
    profiles: [gpu]
    build:
      context: .
      dockerfile: deploy/Dockerfile.gpu
    environment:
      - HF_TOKEN
      - SPECSERVE_API_KEY
      - SPECSERVE_HOST_CONFIG=${SPECSERVE_CONFIG:-configs/smollm2-gpu.yaml}  # see deploy/start.sh
    shm_size: 8gb
    ulimits:
      memlock: -1
      stack: 67108864
    deploy: *gpus
    volumes:
      - cache:/cache
      - engines:/work/engines
      - ./configs:/etc/specserve/configs:ro
      - type: bind
        source: ${SPECSERVE_CONFIG:-configs/smollm2-gpu.yaml}
        target: /etc/specserve/config.yaml
        read_only: true
        bind: {create_host_path: false}
    healthcheck:
      <<: *healthcheck
      start_period: 3h  # and builds the engines

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/monitoring/prometheus:/etc/prometheus:ro
      - metrics:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.3.1
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone who reaches it may look, and nobody can log in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/specserve.json
    volumes:
      - ./deploy/monitoring/grafana:/etc/grafana/provisioning:ro

  locust:
    profiles: [loadtest]
    build:
      context: .
      dockerfile: deploy/Dockerfile.loadtest
    init: true
    command: [--host, "specserve:8001"]
    environment:
      - SPECSERVE_API_KEY
    ports: ["127.0.0.1:8089:8089"]

volumes:
  cache:  # models, and compiled kernels
  engines:
  metrics:
