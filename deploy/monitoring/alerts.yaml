# Without the daemon, workers recompute and stay correct, so none of these is critical.
groups:
  - name: kvdepot
    rules:
      - alert: KvdepotDown
        expr: up{job="kvdepot"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The daemon does not answer, so its workers recompute every prompt.
          description: Read its log, and run `kvdepot doctor` beside it.

      - alert: KvdepotNotReady
        expr: kvdepot_ready == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The daemon is still starting, or has been left drained.
          description: See `kvdepot status`. `kvdepot resume` ends a drain.

      - alert: KvdepotRestarting
        expr: resets(kvdepot_uptime_seconds[30m]) >= 3
        labels: { severity: warning }
        annotations:
          summary: The daemon keeps restarting, and loses its host pool each time.
          description: Look for a fatal CUDA error in its log, or for a kill for lack of memory.

      - alert: KvdepotPoolShort
        expr: kvdepot_host_pool_ready_bytes < ignoring(tier) kvdepot_tier_capacity_bytes{tier="host"}
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The host pool has stopped short of its size.
          description: "`kvdepot status` gives the cause."

      - alert: KvdepotTierDown
        expr: kvdepot_tier_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.tier }} tier does not answer, so what only it holds is recomputed.
          description: "`kvdepot status` has its last error, and `kvdepot doctor` the fix."

      - alert: KvdepotTransfersFailing
        expr: >-
          rate(kvdepot_failed_transfers_total[5m])
          > 0.05 * sum without (operation) (rate(kvdepot_operation_seconds_count{operation!="lookup"}[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: More than one transfer in twenty fails.
          description: "`kvdepot log-level debug` logs the cause of each."

      - alert: KvdepotSheddingStores
        expr: rate(kvdepot_shed_objects_total[5m]) > 0 and kvdepot_ready == 1
        for: 30m
        labels: { severity: info }
        annotations:
          summary: Stores are being dropped.
          description: They come faster than the link, or a quota or the pool is smaller than what is in use.

      - alert: KvdepotWarning
        expr: kvdepot_warnings > 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: The daemon has a warning, such as a namespace that is written and never hit.
          description: "`kvdepot status` shows it."
