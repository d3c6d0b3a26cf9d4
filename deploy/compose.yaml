# vLLM with kvdepot beside it: docker compose -f deploy/compose.yaml up
name: kvdepot

# Both containers must get the same GPUs.
x-gpus: &gpus
  resources:
    reservations:
      devices:
        - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }

services:
  kvdepot:
    build: { context: .., dockerfile: deploy/Dockerfile }
    image: kvdepot
    # It takes its share of the GPU before vLLM, which waits for it to be healthy, takes the rest.
    command: >-
      --host-pool-size=32GiB --host-pool-path=/var/lib/kvdepot/pool --gpu-pool-reserve=all
      --access-group=10001 ${HELPER:+--cluster-helper /run/kvdepot-helper/helper.sock}
    depends_on:
      pool: { condition: service_started }
      helper: { condition: service_started, required: false }
    stop_grace_period: 40s # It writes its pool to the cluster tier as it stops.
    mem_limit: 34g
    deploy: *gpus
    volumes: ["sockets:/run/kvdepot", "helper:/run/kvdepot-helper", "pool:/var/lib/kvdepot/pool"]
    network_mode: none
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  # Docker empties a tmpfs volume once no running container has it. This one only keeps it mounted,
  # so that the cache outlasts a restart or an upgrade of the daemon.
  pool:
    image: debian:12-slim
    command: [sleep, infinity]
    init: true
    user: nobody
    volumes: ["pool:/pool:ro"]
    network_mode: none
    cap_drop: [ALL]
    restart: unless-stopped

  # For a cluster tier on Mooncake Store or S3, set HELPER to the command of its helper, and add
  # --profile helper.
  helper:
    profiles: [helper]
    build: { context: .., dockerfile: deploy/Dockerfile.helpers }
    image: kvdepot-helpers
    command: ${HELPER:-} --socket /run/kvdepot-helper/helper.sock
    environment: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_SESSION_TOKEN, AWS_DEFAULT_REGION]
    volumes: ["helper:/run/kvdepot-helper"]
    network_mode: host # Mooncake's nodes connect to each other, on ports that they choose.
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  vllm:
    build: { context: .., dockerfile: deploy/Dockerfile.vllm }
    image: vllm-kvdepot
    command:
      - ${MODEL:-Qwen/Qwen3-8B}
      - --kv-transfer-config
      - >-
        {"kv_connector": "KvdepotConnector", "kv_connector_module_path": "kvdepot.vllm.connector",
        "kv_role": "kv_both", "kv_connector_extra_config": {"socket": "/run/kvdepot/kvdepot.sock"}}
    depends_on:
      kvdepot: { condition: service_healthy }
    deploy: *gpus
    init: true # CUDA IPC needs PIDs that differ, and the daemon has 1.
    group_add: ["10001"]
    volumes: ["sockets:/run/kvdepot", "models:/root/.cache/huggingface"]
    shm_size: 2g # For vLLM's own processes.
    ports: ["127.0.0.1:8000:8000"]

volumes:
  sockets:
  helper:
  models:
  pool:
    driver_opts:
      type: tmpfs
      device: tmpfs
      o: size=100%,huge=always,mode=0700,uid=10001,gid=10001
