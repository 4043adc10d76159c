# For `promtool test rules`. Each case lists every alert that fires, so it also shows which do not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy fleet, and a brief failover, are quiet
    interval: 1m
    input_series:
      - {series: 'up{job="bulkhead-server", instance="a"}', values: 1x4 0 1x20}
      - {series: 'up{job="bulkhead-node", instance="n"}', values: 1x25}
      - {series: 'bulkhead_raft_has_leader{instance="a"}', values: 1x4 0 1x20}
      - {series: 'bulkhead_server_ready{instance="a"}', values: 1x4 0 0 1x19}
      - {series: 'bulkhead_raft_spare_voters{instance="a"}', values: 1x25}
      - {series: 'bulkhead_raft_term{instance="a"}', values: 2x4 3x20}
      - {series: 'bulkhead_raft_duration_seconds_bucket{instance="a", step="commit", le="0.25"}', values: 0+100x25}
      - {series: 'bulkhead_raft_duration_seconds_bucket{instance="a", step="commit", le="+Inf"}', values: 0+101x25}
      - {series: 'bulkhead_disk_free_bytes{job="bulkhead-server", instance="a"}', values: 9e9x25}
      - {series: 'bulkhead_disk_size_bytes{job="bulkhead-server", instance="a"}', values: 1e11x25}
      - {series: 'bulkhead_fleet_overdue_receipts{instance="a"}', values: 0x25}
      - {series: 'bulkhead_fleet_nodes{instance="a", state="unreachable"}', values: 0x4 9 0x20}
      - {series: 'bulkhead_fleet_nodes{instance="a", state="unfit"}', values: 0x4 9 0x20}
      - {series: 'bulkhead_fleet_queue_age_seconds{instance="a"}', values: 30x25}
      - {series: 'bulkhead_fleet_token_expiry_timestamp_seconds{instance="a", role="harness"}', values: 1e6x25}
      - {series: 'bulkhead_fleet_ca_expiry_timestamp_seconds{instance="a"}', values: 1e8x25}
      - {series: 'bulkhead_node_lease_remaining_seconds{instance="n"}', values: 8x25}
      - {series: 'bulkhead_node_watchdog_present{instance="n"}', values: 1x25}
      - {series: 'bulkhead_node_certificate_start_timestamp_seconds{instance="n"}', values: 0x25}
      - {series: 'bulkhead_node_certificate_expiry_timestamp_seconds{instance="n"}', values: 3000x25}
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertstate="firing"}[20m])
        eval_time: 20m
        exp_samples: []

  - name: two of three servers are down, and the nodes are not blamed
    interval: 1m
    input_series:
      - {series: 'up{job="bulkhead-server", instance="a"}', values: 1x5}
      - {series: 'up{job="bulkhead-server", instance="b"}', values: 0x5}
      - {series: 'up{job="bulkhead-server", instance="c"}', values: 0x5}
      - {series: 'bulkhead_raft_has_leader{instance="a"}', values: 0x5}
      - {series: 'bulkhead_raft_spare_voters{instance="a"}', values: -1x5}
      - {series: 'bulkhead_node_lease_remaining_seconds{instance="n"}', values: 0x5}
    promql_expr_test:
      - expr: &firing count by (alertname, fleet, instance) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="BulkheadQuorumLost"}', value: 1}
          - {labels: '{alertname="BulkheadServerDown", instance="b"}', value: 1}
          - {labels: '{alertname="BulkheadServerDown", instance="c"}', value: 1}

  - name: one fleet has no server up, and another has a majority but no leader
    interval: 1m
    input_series:
      - {series: 'up{fleet="x", job="bulkhead-server", instance="z"}', values: 0x5}
      - {series: 'bulkhead_raft_has_leader{fleet="y", instance="a"}', values: 0x5}
      - {series: 'bulkhead_raft_has_leader{fleet="y", instance="b"}', values: 0x5}
      - {series: 'bulkhead_raft_spare_voters{fleet="y", instance="a"}', values: 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="BulkheadQuorumLost", fleet="x"}', value: 1}
          - {labels: '{alertname="BulkheadServerDown", fleet="x", instance="z"}', value: 1}
          - {labels: '{alertname="BulkheadNoLeader", fleet="y"}', value: 1}

  - name: a bad network and a slow disk
    interval: 1m
    input_series:
      - {series: 'bulkhead_raft_has_leader{instance="a"}', values: 1x10}
      - {series: 'bulkhead_raft_has_leader{instance="b"}', values: 1x10}
      - {series: 'bulkhead_raft_has_leader{instance="c"}', values: 0x10}
      - {series: 'bulkhead_server_ready{instance="b"}', values: 0x10}
      - {series: 'bulkhead_server_ready{instance="c"}', values: 0x10}
      - {series: 'bulkhead_raft_term{instance="a"}', values: 1+1x10}
      - {series: 'bulkhead_raft_duration_seconds_bucket{instance="a", step="commit", le="0.5"}', values: 0+50x10}
      - {series: 'bulkhead_raft_duration_seconds_bucket{instance="a", step="commit", le="1"}', values: 0+100x10}
      - {series: 'bulkhead_raft_duration_seconds_bucket{instance="a", step="commit", le="+Inf"}', values: 0+100x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="BulkheadServerCutOff", instance="c"}', value: 1}
          - {labels: '{alertname="BulkheadServerStuck", instance="b"}', value: 1}
          - {labels: '{alertname="BulkheadLeaderUnstable"}', value: 1}
          - {labels: '{alertname="BulkheadCommitsSlow", instance="a"}', value: 1}

  - name: a small disk, a large one, and a node's
    interval: 1m
    input_series:
      - {series: 'bulkhead_disk_free_bytes{job="bulkhead-server", instance="a"}', values: 536870912x5}
      - {series: 'bulkhead_disk_size_bytes{job="bulkhead-server", instance="a"}', values: 1e9x5}
      - {series: 'bulkhead_disk_free_bytes{job="bulkhead-server", instance="b"}', values: 4294967296x5}
      - {series: 'bulkhead_disk_size_bytes{job="bulkhead-server", instance="b"}', values: 1e11x5}
      - {series: 'bulkhead_disk_free_bytes{job="bulkhead-node", instance="n"}', values: 1x5}
    alert_rule_test:
      - alertname: BulkheadServerDiskLow
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: bulkhead-server, instance: a, severity: warning}
            exp_annotations:
              summary: Server a has 512MiB of disk left, and exits when it has none.
              runbook: docs/operations.md#a-servers-disk-is-full
          - exp_labels: {job: bulkhead-server, instance: b, severity: warning}
            exp_annotations:
              summary: Server b has 4GiB of disk left, and exits when it has none.
              runbook: docs/operations.md#a-servers-disk-is-full

  - name: the fleet's alerts last through a change of leader
    interval: 1m
    input_series:
      - {series: 'bulkhead_fleet_nodes{instance="a", state="unfit"}', values: 2x3 stale}
      - {series: 'bulkhead_fleet_nodes{instance="b", state="unfit"}', values: _x4 2x2}
      - {series: 'bulkhead_fleet_nodes{instance="b", state="unreachable"}', values: _x4 1x2}
      - {series: 'bulkhead_fleet_overdue_receipts{instance="b"}', values: _x4 0 0 1}
      - {series: 'bulkhead_fleet_queue_age_seconds{instance="b"}', values: _x4 1000x2}
      - {series: 'bulkhead_fleet_token_expiry_timestamp_seconds{instance="b", role="harness"}', values: _x4 2e5x2}
      - {series: 'bulkhead_fleet_ca_expiry_timestamp_seconds{instance="b"}', values: _x4 7e6x2}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="BulkheadNodesUnfit"}', value: 1}
          - {labels: '{alertname="BulkheadNodesUnreachable"}', value: 1}
          - {labels: '{alertname="BulkheadStopUnconfirmed"}', value: 1}
          - {labels: '{alertname="BulkheadSessionsWait"}', value: 1}
          - {labels: '{alertname="BulkheadTokenExpires"}', value: 1}
          - {labels: '{alertname="BulkheadCAExpires"}', value: 1}

  - name: nodes in trouble
    interval: 1m
    input_series:
      - {series: 'bulkhead_raft_has_leader{instance="a"}', values: 1x10}
      - {series: 'up{job="bulkhead-node", instance="m"}', values: 0x10}
      - {series: 'bulkhead_node_lease_remaining_seconds{instance="n"}', values: 0x10}
      - {series: 'bulkhead_node_watchdog_present{instance="n"}', values: 0x10}
      - {series: 'bulkhead_node_certificate_start_timestamp_seconds{instance="n"}', values: -9000x10}
      - {series: 'bulkhead_node_certificate_expiry_timestamp_seconds{instance="n"}', values: 1000x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="BulkheadNodeAgentDown", instance="m"}', value: 1}
          - {labels: '{alertname="BulkheadNodeWithoutLease", instance="n"}', value: 1}
          - {labels: '{alertname="BulkheadWatchdogMissing", instance="n"}', value: 1}
          - {labels: '{alertname="BulkheadNodeCertificateExpires", instance="n"}', value: 1}

  - name: a tripwire stops a session in one fleet, and only logs in another
    interval: 1m
    input_series:
      - {series: 'bulkhead_trips_total{fleet="x", instance="a", tripwire="canary", action="pause"}', values: 0 0 1x20}
      - {series: 'bulkhead_fleet_holds{fleet="x", instance="a", kind="tripwire"}', values: 0 0 1x20}
      - {series: 'bulkhead_webhook_trips_total{fleet="x", instance="a", outcome="failed"}', values: 0x3 1x18}
      - {series: 'bulkhead_trips_total{fleet="y", instance="b", tripwire="canary", action="log"}', values: 0+1x22}
      - {series: 'bulkhead_fleet_holds{fleet="y", instance="b", kind="operator"}', values: 1x22}
      - {series: 'bulkhead_webhook_trips_total{fleet="y", instance="b", outcome="delivered"}', values: 0+1x22}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="BulkheadTripwireStop", fleet="x"}', value: 1}
          - {labels: '{alertname="BulkheadWebhookMissesTrips", fleet="x", instance="a"}', value: 1}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BulkheadTripwireHolds", fleet="x"}', value: 1}

  - name: one audit spool backs up and drops, while the trail is full and a node lies
    interval: 1m
    input_series:
      - {series: 'bulkhead_audit_spool_bytes{fleet="x", instance="a"}', values: 0+10x10}
      - {series: 'bulkhead_audit_spool_bytes{fleet="x", instance="b"}', values: 5x10}
      - {series: 'bulkhead_audit_spool_limit_bytes{fleet="x", instance="a"}', values: 160x10}
      - {series: 'bulkhead_audit_spool_limit_bytes{fleet="x", instance="b"}', values: 160x10}
      - {series: 'bulkhead_audit_dropped_events_total{fleet="x", instance="a"}', values: 0x7 5x2}
      - {series: 'bulkhead_audit_dropped_events_total{fleet="x", instance="b"}', values: 9x10}
      - {series: 'bulkhead_audit_evicted_records_total{fleet="x", instance="b"}', values: 0x7 5x2}
      - {series: 'bulkhead_audit_disowned_records_total{fleet="x", instance="b"}', values: 0x7 1x2}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="BulkheadAuditBacklog", fleet="x", instance="a"}', value: 1}
          - {labels: '{alertname="BulkheadAuditDropping", fleet="x", instance="a"}', value: 1}
          - {labels: '{alertname="BulkheadAuditEvicting", fleet="x"}', value: 1}
          - {labels: '{alertname="BulkheadAuditDisowned", fleet="x"}', value: 1}

  - name: an upgrade that is left half done
    interval: 1m
    input_series:
      - {series: 'bulkhead_build_info{job="bulkhead-server", instance="a", version="v1"}', values: 1x370}
      - {series: 'bulkhead_build_info{job="bulkhead-server", instance="b", version="v2"}', values: 1x370}
    promql_expr_test:
      - expr: *firing
        eval_time: 5h
        exp_samples: []
      - expr: *firing
        eval_time: 6h5m
        exp_samples:
          - {labels: '{alertname="BulkheadUpgradeUnfinished"}', value: 1}

  - name: one fleet drops young usage records, one has a clock that is behind, and one is well
    interval: 1m
    input_series:
      - {series: 'bulkhead_fleet_usage_dropped_timestamp_seconds{fleet="x"}', values: 60x1500}
      - {series: 'bulkhead_fleet_usage_clock_ahead_seconds{fleet="y"}', values: 3600x10}
      - {series: 'bulkhead_fleet_usage_dropped_timestamp_seconds{fleet="z"}', values: 0x10}
      - {series: 'bulkhead_fleet_usage_clock_ahead_seconds{fleet="z"}', values: 2x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="BulkheadUsageDropping", fleet="x"}', value: 1}
          - {labels: '{alertname="BulkheadUsageClockStopped", fleet="y"}', value: 1}
      - expr: *firing
        eval_time: 25h
        exp_samples: []

  - name: one fleet has lost its gateway, one is draining one of two, and one has none
    interval: 1m
    input_series:
      - {series: 'bulkhead_fleet_gateways{fleet="x", state="ready"}', values: 0x10}
      - {series: 'bulkhead_fleet_gateways{fleet="x", state="unreachable"}', values: 1x10}
      - {series: 'up{fleet="x", job="bulkhead-gateway", instance="g"}', values: 0x10}
      - {series: 'bulkhead_fleet_gateways{fleet="y", state="ready"}', values: 1x10}
      - {series: 'bulkhead_fleet_gateways{fleet="y", state="draining"}', values: 1x10}
      - {series: 'bulkhead_gateway_certificate_start_timestamp_seconds{fleet="y", instance="h"}', values: -9000x10}
      - {series: 'bulkhead_gateway_certificate_expiry_timestamp_seconds{fleet="y", instance="h"}', values: 1000x10}
      - {series: 'bulkhead_fleet_gateways{fleet="z", state="ready"}', values: 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="BulkheadNoGateway", fleet="x"}', value: 1}
          - {labels: '{alertname="BulkheadGatewaysOutOfService", fleet="x"}', value: 1}
          - {labels: '{alertname="BulkheadGatewayDown", fleet="x", instance="g"}', value: 1}
          - {labels: '{alertname="BulkheadGatewayCertificateExpires", fleet="y", instance="h"}', value: 1}
