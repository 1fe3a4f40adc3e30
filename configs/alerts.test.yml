# In each case the alert fires for the node `ill`, and not for `well`.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'relay_ready{instance="ill"}', values: "0x20"}
      - {series: 'relay_ready{instance="well"}', values: "0 0 1x20"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelayNotReady", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_config_age_seconds{instance="ill"}', values: "0+60x20"}
      - {series: 'relay_config_age_seconds{instance="well"}', values: "0+60x4 0x16"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelayFlagsStale", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_config_age_seconds{instance="ill"}', values: "21600+60x20"}
      - {series: 'relay_config_age_seconds{instance="well"}', values: "3600+60x20"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelayFlagsVeryStale", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_refused_updates_total{instance="ill", kind="flag"}', values: "0x5 1x15"}
      - {series: 'relay_refused_updates_total{instance="well", kind="flag"}', values: "3x20"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelayUpdateRefused", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_lagging_children{instance="ill"}', values: "1x20"}
      - {series: 'relay_lagging_children{instance="well"}', values: "9x7 0 9x12"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelayChildrenLagging", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_reconnects_total{instance="ill"}', values: "0+2x20"}
      - {series: 'relay_reconnects_total{instance="well"}', values: "0+2x20"}
      - {series: 'relay_config_age_seconds{instance="ill"}', values: "0x20"}
      - {series: 'relay_config_age_seconds{instance="well"}', values: "0+60x20"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelayLinkFlapping", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_resyncs_total{instance="ill", cause="digest"}', values: "0+1x20"}
      - {series: 'relay_resyncs_total{instance="well", cause="digest"}', values: "0x5 1x15"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelayResyncing", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_dropped_subscribers_total{instance="ill"}', values: "0+1x20"}
      - {series: 'relay_dropped_subscribers_total{instance="well"}', values: "0x5 1x15"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelayDroppingSubscribers", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_snapshot_writes_total{instance="ill", outcome="failed"}', values: "0x5 1x15"}
      - {series: 'relay_snapshot_writes_total{instance="well", outcome="failed"}', values: "0x20"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelaySnapshotNotWritten", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_oversized_snapshots_total{instance="ill"}', values: "0x5 1x15"}
      - {series: 'relay_oversized_snapshots_total{instance="well"}', values: "0x20"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelaySnapshotTooLarge", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_overrides{instance="ill"}', values: "1x1500"}
      - {series: 'relay_overrides{instance="well"}', values: "1x600 0x900"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelayOverrideForgotten", alertstate="firing"})
        eval_time: 25h
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_certificate_expiry_timestamp_seconds{instance="ill"}', values: "500000x90"}
      - {series: 'relay_certificate_expiry_timestamp_seconds{instance="well"}', values: "500000x30 7000000x60"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelayCertificateExpiring", alertstate="firing"})
        eval_time: 80m
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_event_loop_lag_seconds{instance="ill"}', values: "0.8x20"}
      - {series: 'relay_event_loop_lag_seconds{instance="well"}', values: "0.01x10 2 0.01x9"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="RelayEventLoopStalling", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{instance="ill"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'relay_config_age_seconds{instance="edge-1"}', values: "0+60x20"}
    alert_rule_test:
      - alertname: RelayFlagsStale
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: edge-1, severity: warning}
            exp_annotations:
              summary: edge-1 serves flags that are 10m 0s old
              description: Find the highest stale node with `relay status`, and read its /health/detail.
