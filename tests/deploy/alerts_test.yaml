# For `promtool test rules`: each alert fires for the daemon that has its fault, and for no other.
rule_files: [../../deploy/monitoring/alerts.yaml]

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="kvdepot", instance="well"}', values: 1x60 }
      - { series: 'up{job="kvdepot", instance="down"}', values: 0x60 }
      - { series: 'kvdepot_ready{instance="well"}', values: 1x60 }
      - { series: 'kvdepot_ready{instance="shedding"}', values: 1x60 }
      - { series: 'kvdepot_ready{instance="drained"}', values: 0x60 }
      - { series: 'kvdepot_uptime_seconds{instance="well"}', values: 0+60x40 0+60x20 }
      - { series: 'kvdepot_uptime_seconds{instance="looping"}', values: 0+60x40 5 65 5 65 5+60x20 }
      - { series: 'kvdepot_tier_capacity_bytes{instance="well", tier="host"}', values: 8x60 }
      - { series: 'kvdepot_tier_capacity_bytes{instance="well", tier="disk"}', values: 80x60 }
      - { series: 'kvdepot_tier_capacity_bytes{instance="short", tier="host"}', values: 8x60 }
      - { series: 'kvdepot_host_pool_ready_bytes{instance="well"}', values: 8x60 }
      - { series: 'kvdepot_host_pool_ready_bytes{instance="short"}', values: 4x60 }
      - { series: 'kvdepot_operation_seconds_count{instance="well", operation="load"}', values: 0+100x60 }
      - { series: 'kvdepot_operation_seconds_count{instance="failing", operation="load"}', values: 0+100x60 }
      - { series: 'kvdepot_operation_seconds_count{instance="failing", operation="lookup"}', values: 0+999x60 }
      - { series: 'kvdepot_failed_transfers_total{instance="well"}', values: 0+1x60 }
      - { series: 'kvdepot_failed_transfers_total{instance="failing"}', values: 0+10x60 }
      - { series: 'kvdepot_shed_objects_total{instance="well"}', values: 7x60 }
      - { series: 'kvdepot_shed_objects_total{instance="shedding"}', values: 0+1x60 }
      - { series: 'kvdepot_shed_objects_total{instance="drained"}', values: 0+1x60 }
      - { series: 'kvdepot_tier_up{instance="well", tier="disk"}', values: 1x60 }
      - { series: 'kvdepot_tier_up{instance="cut-off", tier="cluster"}', values: 0x60 }
      - { series: 'kvdepot_warnings{instance="well"}', values: 0x60 }
      - { series: 'kvdepot_warnings{instance="unhit"}', values: 1x60 }
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples:
          - { labels: '{alertname="KvdepotDown", instance="down"}', value: 1 }
          - { labels: '{alertname="KvdepotNotReady", instance="drained"}', value: 1 }
          - { labels: '{alertname="KvdepotRestarting", instance="looping"}', value: 1 }
          - { labels: '{alertname="KvdepotPoolShort", instance="short"}', value: 1 }
          - { labels: '{alertname="KvdepotTransfersFailing", instance="failing"}', value: 1 }
          - { labels: '{alertname="KvdepotSheddingStores", instance="shedding"}', value: 1 }
          - { labels: '{alertname="KvdepotTierDown", instance="cut-off"}', value: 1 }
          - { labels: '{alertname="KvdepotWarning", instance="unhit"}', value: 1 }
