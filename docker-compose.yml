# docker compose up                                         the native runtime, on a CPU
# docker compose up gpu                                     builds TensorRT-LLM engines once, and serves them
# SPECSERVE_CONFIG=configs/NAME.yaml docker compose up ...  either, with another configuration
name: specserve

x-server: &server
  init: true
  # Triton has no authentication, so its ports reach the host's loopback only.
  ports:
    - "127.0.0.1:8000:8000"
    - "127.0.0.1:8001:8001"
    - "127.0.0.1:8002:8002"
  environment:
    - HF_TOKEN
  stop_grace_period: 30s

x-healthcheck: &healthcheck
  test:
    - CMD
    - python3
    - -c
    - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/v2/health/ready'); assert c.getresponse().status == 200
  interval: 10s
  timeout: 5s
  retries: 3

services:
  cpu:
    <<: *server
    build:
      context: .
      dockerfile: deploy/Dockerfile.cpu
    shm_size: 1gb
    volumes:
      - cache:/cache
      - type: bind
        source: ${SPECSERVE_CONFIG:-configs/default.yaml}
        target: /etc/specserve/config.yaml
        read_only: true
        bind: {create_host_path: false}
    healthcheck:
      <<: *healthcheck
      start_period: 30m  # the first start downloads the models

  gpu:
    <<: *server
    profiles: [gpu]
    build:
      context: .
      dockerfile: deploy/Dockerfile.gpu
    shm_size: 8gb
    ulimits:
      memlock: -1
      stack: 67108864
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    volumes:
      - cache:/cache
      - engines:/work/engines
      - type: bind
        source: ${SPECSERVE_CONFIG:-configs/smollm2-gpu.yaml}
        target: /etc/specserve/config.yaml
        read_only: true
        bind: {create_host_path: false}
    healthcheck:
      <<: *healthcheck
      start_period: 3h  # and builds the engines

volumes:
  cache:  # models, and compiled CPU kernels
  engines:
