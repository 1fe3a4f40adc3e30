# Prometheus alert rules for relay. Add this file to `rule_files`.
#
# A node goes on serving through an outage, so most of these are warnings: applications are well,
# but a change would not reach them. Prometheus's own `up` says when a node is down altogether.
groups:
  - name: relay
    rules:
      - alert: RelayNotReady
        expr: relay_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no flags, or they are older than ready_max_age_secs"
          description: New subscribers get no flags from it. /health/detail names the cause.

      - alert: RelayFlagsStale
        expr: relay_config_age_seconds > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves flags that are {{ $value | humanizeDuration }} old"
          description: Find the highest stale node with `relay status`, and read its /health/detail.

      - alert: RelayFlagsVeryStale
        expr: relay_config_age_seconds > 6 * 3600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} serves flags that are {{ $value | humanizeDuration }} old"
          description: Inherited clients lapse after client_stale_if_error_secs, a day by default.

      - alert: RelayUpdateRefused
        expr: increase(relay_refused_updates_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a {{ $labels.kind }} and kept the last good one"
          description: Its log and /health/detail name the source, the flag and the cause.

      - alert: RelayChildrenLagging
        expr: relay_lagging_children > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nodes that follow {{ $labels.instance }} have not applied its newest flags"
          description: "`relay status` names them."

      - alert: RelayLinkFlapping
        # A link that is simply down shows as stale flags.
        expr: increase(relay_reconnects_total[15m]) > 10 and relay_config_age_seconds < 60
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing its upstream"
          description: Look for a proxy that cuts idle or long streams.

      - alert: RelayResyncing
        expr: increase(relay_resyncs_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps asking for a fresh snapshot ({{ $labels.cause }})"
          description: What its upstream sends does not add up. Its log has the details.

      - alert: RelayDroppingSubscribers
        expr: increase(relay_dropped_subscribers_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is dropping subscribers that fall behind"
          description: They reconnect and get the newest flags. Its log names their clients.

      - alert: RelaySnapshotNotWritten
        expr: increase(relay_snapshot_writes_total{outcome="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its local snapshot"
          description: A restart in an outage would give it old flags, or none. Check state_dir.

      - alert: RelaySnapshotTooLarge
        expr: increase(relay_oversized_snapshots_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves a snapshot over 4 MiB"
          description: Stock providers refuse it. Split the flags into sets, and use selectors.

      - alert: RelayOverrideForgotten
        expr: relay_overrides > 0
        for: 24h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} has had an override in force for a day"
          description: Make the change in the flag's source, then clear the override.

      - alert: RelayCertificateExpiring
        expr: relay_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires in under a week"
          description: Replace its files. The node loads them with no restart.

      - alert: RelayEventLoopStalling
        expr: relay_event_loop_lag_seconds > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU"
          description: A node uses one core. Give it a whole one, or spread its subscribers.
