# Each runbook is a section of the operations manual. See prometheus.yml for the labels that are needed.
groups:
  - name: bulkhead-servers
    rules:
      - alert: BulkheadServerDown
        expr: up{job="bulkhead-server"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.instance }} is down, or hangs."
          runbook: docs/operations.md#a-server-is-down

      - alert: BulkheadNoLeader
        expr: max by (fleet) (bulkhead_raft_has_leader) == 0 and max by (fleet) (bulkhead_raft_spare_voters) >= 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Most servers reach each other but none leads, so sessions are frozen.
          runbook: docs/operations.md#there-is-no-leader

      - alert: BulkheadQuorumLost
        expr: max by (fleet) (bulkhead_raft_spare_voters) < 0 or sum by (fleet) (up{job="bulkhead-server"}) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Too few servers reach each other to elect a leader, so sessions are frozen.
          runbook: docs/operations.md#quorum-is-lost

      - alert: BulkheadServerCutOff
        expr: bulkhead_raft_has_leader == 0 and on (fleet) max by (fleet) (bulkhead_raft_has_leader) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.instance }} does not hear from the leader that the others follow."
          runbook: docs/operations.md#the-network-is-partitioned

      - alert: BulkheadLeaderUnstable
        # Restarting five servers one by one may take five terms.
        expr: max by (fleet) (changes(bulkhead_raft_term[15m])) > 6
        labels: {severity: warning}
        annotations:
          summary: The servers keep holding elections.
          runbook: docs/operations.md#the-network-is-partitioned

      - alert: BulkheadServerStuck
        expr: bulkhead_server_ready == 0 and bulkhead_raft_has_leader == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.instance }} knows the leader but does not catch up."
          runbook: docs/operations.md#a-server-hangs

      - alert: BulkheadCommitsSlow
        expr: histogram_quantile(0.9, rate(bulkhead_raft_duration_seconds_bucket{step="commit"}[5m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Commits on {{ $labels.instance }} take over half a second, and stops wait behind them."
          runbook: docs/operations.md#a-server-hangs

      - alert: BulkheadServerDiskLow
        expr: |
          bulkhead_disk_free_bytes{job="bulkhead-server"} < 2 ^ 30
          or bulkhead_disk_free_bytes{job="bulkhead-server"} < bulkhead_disk_size_bytes / 20
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.instance }} has {{ $value | humanize1024 }}B of disk left, and exits when it has none."
          runbook: docs/operations.md#a-servers-disk-is-full

      - alert: BulkheadUpgradeUnfinished
        expr: count by (fleet) (count by (fleet, version) (bulkhead_build_info{job="bulkhead-server"})) > 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: The servers have run different versions for six hours.
          runbook: docs/operations.md#upgrade

  # Only the leader exports these metrics. Taking the maximum keeps an alert going through a failover.
  - name: bulkhead-fleet
    rules:
      - alert: BulkheadStopUnconfirmed
        expr: max by (fleet) (bulkhead_fleet_overdue_receipts) > 0
        labels: {severity: critical}
        annotations:
          summary: A pause or revocation is past its deadline, and a node or gateway has not confirmed it.
          runbook: docs/operations.md#a-stop-is-unconfirmed

      - alert: BulkheadUsageDropping
        expr: time() - (max by (fleet) (bulkhead_fleet_usage_dropped_timestamp_seconds) > 0) < 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: "Usage records that are only {{ $value | humanizeDuration }} old have been dropped."
          runbook: docs/operations.md#usage-may-go-unbilled

      - alert: BulkheadUsageClockStopped
        expr: max by (fleet) (bulkhead_fleet_usage_clock_ahead_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The leader's clock is {{ $value | humanizeDuration }} behind the log, and no time is billed until it has caught up."
          runbook: docs/operations.md#usage-may-go-unbilled

      - alert: BulkheadNodesUnreachable
        expr: max by (fleet) (bulkhead_fleet_nodes{state="unreachable"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Nodes that do not renew their lease: {{ $value }}."
          runbook: docs/operations.md#a-node-is-unreachable

      - alert: BulkheadNodesUnfit
        expr: max by (fleet) (bulkhead_fleet_nodes{state="unfit"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Nodes that are unfit for new sessions: {{ $value }}."
          runbook: docs/operations.md#a-node-is-unfit

      - alert: BulkheadSessionsWait
        expr: max by (fleet) (bulkhead_fleet_queue_age_seconds) > 15 * 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A session has waited {{ $value | humanizeDuration }} for a node."
          runbook: docs/operations.md#sessions-wait

      - alert: BulkheadTokenExpires
        expr: min by (fleet, role) (bulkhead_fleet_token_expiry_timestamp_seconds) - time() < 3 * 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: "A token of role {{ $labels.role }} expires within three days."
          runbook: docs/operations.md#a-token-or-certificate-is-about-to-expire

      - alert: BulkheadCAExpires
        expr: min by (fleet) (bulkhead_fleet_ca_expiry_timestamp_seconds) - time() < 90 * 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: The fleet's CA certificate expires within 90 days.
          runbook: docs/operations.md#a-token-or-certificate-is-about-to-expire

  - name: bulkhead-tripwires
    rules:
      - alert: BulkheadTripwireStop
        expr: sum by (fleet, tripwire, action) (increase(bulkhead_trips_total{action!="log"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Tripwire {{ $labels.tripwire }} has made a stop: {{ $labels.action }}."
          runbook: docs/operations.md#a-tripwire-has-stopped-a-session

      - alert: BulkheadTripwireHolds
        # A drill's holds are gone sooner.
        expr: max by (fleet) (bulkhead_fleet_holds{kind="tripwire"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Holds by tripwires that wait for an operator: {{ $value }}."
          runbook: docs/operations.md#a-tripwire-has-stopped-a-session

      - alert: BulkheadWebhookMissesTrips
        expr: sum by (fleet, instance) (increase(bulkhead_webhook_trips_total{outcome!="delivered"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.instance }} could not tell the webhook of every trip."
          runbook: docs/operations.md#the-webhook-misses-trips

  - name: bulkhead-audit
    rules:
      - alert: BulkheadAuditBacklog
        expr: bulkhead_audit_spool_bytes > bulkhead_audit_spool_limit_bytes / 8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot get its audit trail to the servers, and will drop events."
          runbook: docs/operations.md#the-audit-trail-is-incomplete

      - alert: BulkheadAuditDropping
        expr: increase(bulkhead_audit_dropped_events_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has kept only a count of some audit events."
          runbook: docs/operations.md#the-audit-trail-is-incomplete

      - alert: BulkheadAuditEvicting
        expr: sum by (fleet) (increase(bulkhead_audit_evicted_records_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The audit trail has reached --audit-size, and is losing its oldest records."
          runbook: docs/operations.md#the-audit-trail-is-incomplete

      - alert: BulkheadAuditDisowned
        expr: sum by (fleet) (increase(bulkhead_audit_disowned_records_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A node or gateway has recorded what was not its to record."
          runbook: docs/operations.md#the-audit-trail-is-incomplete

  - name: bulkhead-nodes
    rules:
      - alert: BulkheadNodeAgentDown
        expr: up{job="bulkhead-node"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The node agent on {{ $labels.instance }} is down, or hangs."
          runbook: docs/operations.md#a-node-is-unreachable

      - alert: BulkheadNodeWithoutLease
        # Without a leader no node has one, and the servers' alerts say so once.
        expr: bulkhead_node_lease_remaining_seconds == 0 and on (fleet) max by (fleet) (bulkhead_raft_has_leader) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.instance }} holds no lease, so its sessions are frozen."
          runbook: docs/operations.md#a-node-is-unreachable

      - alert: BulkheadWatchdogMissing
        expr: bulkhead_node_watchdog_present == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Node {{ $labels.instance }} has no watchdog."
          runbook: docs/operations.md#a-node-is-unfit

      - alert: BulkheadNodeCertificateExpires
        # By now it should long have been renewed.
        expr: |
          bulkhead_node_certificate_expiry_timestamp_seconds - time()
          < (bulkhead_node_certificate_expiry_timestamp_seconds - bulkhead_node_certificate_start_timestamp_seconds) / 4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.instance }} has not renewed its certificate."
          runbook: docs/operations.md#a-token-or-certificate-is-about-to-expire

  - name: bulkhead-gateways
    rules:
      - alert: BulkheadNoGateway
        # A fleet that has no gateway at all is taken to want none.
        expr: max by (fleet) (bulkhead_fleet_gateways{state="ready"}) == 0 and max by (fleet) (bulkhead_fleet_gateways) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No gateway is ready, so sessions reach nothing.
          runbook: docs/operations.md#a-gateway-is-out-of-service

      - alert: BulkheadGatewaysOutOfService
        expr: max by (fleet, state) (bulkhead_fleet_gateways{state=~"unreachable|suspended|revoked"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Gateways that are {{ $labels.state }}, and keep receipts from confirming: {{ $value }}."
          runbook: docs/operations.md#a-gateway-is-out-of-service

      - alert: BulkheadGatewayDown
        expr: up{job="bulkhead-gateway"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Gateway {{ $labels.instance }} is down, or hangs."
          runbook: docs/operations.md#a-gateway-is-out-of-service

      - alert: BulkheadGatewayCertificateExpires
        expr: |
          bulkhead_gateway_certificate_expiry_timestamp_seconds - time()
          < (bulkhead_gateway_certificate_expiry_timestamp_seconds - bulkhead_gateway_certificate_start_timestamp_seconds) / 4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Gateway {{ $labels.instance }} has not renewed its certificate."
          runbook: docs/operations.md#a-token-or-certificate-is-about-to-expire
