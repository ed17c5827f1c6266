# docker compose -f deploy/compose.yaml up cpu     or: up cuda
# Settings come from the environment or from deploy/.env.
name: rankscope

x-server: &server
  environment:
    RANKSCOPE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    RANKSCOPE_TENSOR_PARALLEL_SIZE: ${TP:-1}
    HF_TOKEN:
    VLLM_API_KEY:
  ports: ["127.0.0.1:8000:8000"] # set VLLM_API_KEY before opening this to other hosts
  volumes: ["state:/var/lib/rankscope"] # models and profiles
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 2m # requests drain, and a recording profile is written

services:
  cpu:
    <<: *server
    profiles: [cpu]
    image: rankscope:cpu
    build: { context: .., dockerfile: deploy/Dockerfile, target: cpu }

  cuda:
    <<: *server
    profiles: [cuda]
    image: rankscope:cuda
    build: { context: .., dockerfile: deploy/Dockerfile, target: cuda }
    shm_size: 8g # for NCCL
    ulimits: { memlock: -1 }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

volumes:
  state:
