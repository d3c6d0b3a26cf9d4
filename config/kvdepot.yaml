# Every setting of kvdepotd, with its default. Use it with `kvdepotd --config FILE`.
# Sizes: 64GiB, 64Gi and 64g are powers of 1024; 64GB is powers of 1000. Durations: 250ms, 30s, 5m.

# Where to listen; --socket overrides it. The default has the daemon's user id in it.
# socket: /tmp/kvdepot-1000/kvdepot.sock

host_pool:
  # The cache's capacity. All of it becomes resident, and is pinned once a GPU is in use.
  size: 4GiB
  # How much is touched and pinned at a time. Pinning holds up other users of the GPU driver.
  segment_size: 256MiB

gpu_pool:
  # Staging memory on each GPU in use. On a nearly full GPU the daemon takes less, down to 8MiB.
  # Its CUDA context takes about 600MiB more.
  size: 256MiB
  # GPUs on which to take both at start, before workers fill them: UUIDs, or `all`.
  reserve: []

# How long a lookup's result is kept from eviction if nobody loads or releases it.
lease_time: 30s

transfer:
  # `direct` copies each page over the link; `staged` copies whole objects, and scatters or gathers
  # them on the GPU; `auto` stages pages of less than 64KiB.
  path: auto
  # Threads that copy for workers without a GPU, in each direction. The default is one for each
  # core, up to 4.
  # cpu_threads: 4
