# Every setting of kvdepotd, with its default. Use it with `kvdepotd --config FILE`, and check it with
# `kvdepot config check FILE`. A flag overrides the file: --host-pool-size for host_pool.size.
#
# Sizes: 64GiB, 64Gi and 64g are powers of 1024; 64GB is powers of 1000. Durations: 250ms, 30s, 5m, 7d.
# A relative path starts in this file's folder. In place of each KEY_file, KEY may give the secret.

# Where workers find the daemon. The default is $KVDEPOT_SOCKET, or has the daemon's user id in it.
# socket: /tmp/kvdepot-1000/kvdepot.sock

host_pool:
  # The cache's capacity. All of it becomes resident, and is pinned once a GPU is in use. It may be a
  # share, such as 40%, of the machine's memory or of the cgroup's limit, whichever is less. Give a
  # real engine several times the KV that its GPUs hold.
  size: 4GiB
  # A folder on tmpfs or hugetlbfs. With it, the pool outlasts a stop, a crash and an upgrade.
  # path: /dev/shm/kvdepot
  # How much is touched and pinned at a time. Pinning holds up other users of the GPU driver.
  segment_size: 256MiB
  # Bounds the index's memory. The default is one for each 16KiB of the pool, and at least 65536.
  # max_objects: 262144
  # `adaptive` learns which kinds of prompt come back; `lru` drops the least recently used.
  eviction: adaptive

gpu_pool:
  # Staging memory on each GPU in use. On a nearly full GPU the daemon takes less, down to 8MiB.
  # Its CUDA context takes about 300MiB more.
  staging_size: 256MiB
  # More memory on each, which keeps the objects that were used last. They load at the speed of the
  # GPU's memory, and a store that fits frees the worker's blocks before it crosses PCIe.
  cache_size: 0
  # GPUs on which to take all this at start, before workers fill them: UUIDs, or `all`.
  reserve: []

# How long a lookup's result is kept from eviction if nobody loads or releases it.
lease_time: 30s
# How long after its store an object may hit, in any tier. The default is no limit.
# max_age: 7d

transfer:
  # `direct` copies each page over PCIe; `staged` copies whole objects, and scatters or gathers
  # them on the GPU; `auto` chooses by the page size and by whether the worker is busy.
  path: auto
  # `lossless` keeps bfloat16 in about 77% of its size, in every tier and over PCIe. Its kernels take
  # GPU time from a busy worker, so `auto` compresses only while the pool or PCIe is the limit. See
  # docs/operating.md.
  codec: none
  # Threads that copy for workers without a GPU, in each direction. The default is one for each
  # core, up to 4.
  # cpu_threads: 4

# The tiers below the host pool are off unless they are set here. See tiered.yaml.
disk:
  # A folder for this daemon alone, or a list with one on each drive, and how much the files of each
  # take. A new size keeps all that fits.
  # path: /var/cache/kvdepot
  # size: 1TiB
  # Spares the drives: beyond this much in a day to one folder, writes are dropped. 0 is no limit.
  daily_writes: 0
  # `auto` uses io_uring and direct I/O where it can; `fallback` uses neither.
  io: auto

cluster:
  # A Valkey or Redis server, or some nodes of a cluster.
  addresses: []
  # In their place, the socket of kvdepot-mooncake or kvdepot-s3.
  # helper: /run/kvdepot/helper.sock
  # user: kvdepot
  # password_file: cluster.password
  # Daemons share objects, and purges, only under one prefix.
  key_prefix: kvdepot
  # How long an object stays after its last use.
  expiry: 24h
  # A server that is silent for this long is left out until it answers.
  timeout: 1s
  # TLS to Valkey or Redis. Each server's certificate must be for its host, or for server_name, and
  # be signed by an authority of the system's, or by ca.
  tls: false
  # ca: cluster-ca.pem
  # server_name: cache.example
  # For servers that verify their clients.
  # certificate: cluster-client.pem
  # key: cluster-client.key

# Encrypts what is written to the disk and the cluster.
encryption:
  # `openssl rand -hex 32` makes one. Daemons share objects only under one key.
  # key_file: records.key
  # Where records that were written without a key still hit: disk, all or none.
  plain_records: disk

# How long a lookup may fetch from those tiers. It stops earlier if the engine could recompute sooner.
fetch_timeout: 30s
# How long a clean stop may write the host pool to them.
flush_timeout: 20s

# Without these, only the daemon's own user can use it. See shared-machine.yaml.
access:
  # A group, by name or number, whose users may attach workers.
  # group: inference
  # A group whose users may use the admin socket.
  # admin_group: operators
  # Admin calls that change anything then need this token, also on the admin socket.
  # admin_token_file: admin.token

# If any are listed, no other tenant can attach.
tenants:
  # chat:
  #   # Its share of the host pool. Beyond it, the tenant evicts its own objects.
  #   quota: 1GiB
  #   # The same for the disk tier.
  #   disk_quota: 100GiB
  #   # If both this and the max_age above are set, the shorter holds.
  #   max_age: 24h
  #   # A worker must run as one of these users, or give the token. With neither, any worker may.
  #   users: [1001]
  #   token_file: chat.token

# Nothing listens on TCP unless it is set here. See monitored.yaml.
tcp:
  # Prometheus metrics at /metrics, and probes at /livez and /readyz.
  # metrics: 127.0.0.1:7471
  # Admin calls and the stream of events. To change anything they need access.admin_token.
  # admin: 127.0.0.1:7470
  # TLS, in PEM. Beyond loopback it is required, and so is one of the two after it.
  # certificate: tls.crt
  # key: tls.key
  # Callers must give this bearer token.
  # token_file: tcp.token
  # Callers must have a certificate that this authority has signed.
  # client_ca: ca.crt

log:
  # debug, info, warning or error. `kvdepot log-level` changes it in a running daemon.
  level: info
  # text, or json for one object a line.
  format: text
