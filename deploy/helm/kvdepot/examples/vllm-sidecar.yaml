# Values for vLLM with a daemon in its pod.
mode: sidecar

worker:
  container:
    name: vllm
    image: vllm-kvdepot # Built from deploy/Dockerfile.vllm.
    args:
      - Qwen/Qwen3-8B
      - --kv-transfer-config
      - >-
        {"kv_connector": "KvdepotConnector", "kv_connector_module_path": "kvdepot.vllm.connector",
        "kv_role": "kv_both", "kv_connector_extra_config": {"socket": "/run/kvdepot/kvdepot.sock"}}
    ports:
      - { name: http, containerPort: 8000 }
    readinessProbe:
      httpGet: { path: /health, port: http }
    resources:
      limits:
        nvidia.com/gpu: 1
    volumeMounts:
      - { name: shm, mountPath: /dev/shm }
  volumes:
    # For vLLM's own processes.
    - { name: shm, emptyDir: { medium: Memory } }
