x-small: &small
  image: builtin:busybox
  memory: 128MiB

tenants:
  - name: acme
    quota: {sessions: 200, vcpus: 400, cores: 100, memory: 512GiB, claimed_nodes: 0}
    nomad_namespaces: [acme-jobs]

destinations:
  - name: tickets
    tenant: acme
    url: https://tickets.example.test
    owner: support
    purpose: Read a ticket
    credential: {secret: tickets-token, as: header, header: X-Key}
    tools:
      - name: read
        method: GET
        path: /tickets/{ticket}
        users: [ana]
        query: {page: "*"}
        max_response_bytes: 1MiB
        read: true
      - {name: attach, method: POST, path: /files/**, max_request_bytes: 4096, allow_in_path: [spaces]}
      - {name: follow, method: GET, path: /events, websocket: true}
    expect:
      - {allow: GET /tickets/41, params: {ticket: 41}, user: ana}
      - {deny: GET /tickets/42, params: {ticket: 41}, user: ana}
  - name: mirror
    tenant: acme
    url: http://*.mirror.example.test
    owner: build
    purpose: Download dependencies
    wildcard: true
    plain_http: true
    private_ranges: [10.0.0.0/8]
    expires: 2030-01-31
    tools: [{name: get, method: GET, path: /**}]
  - name: db
    tenant: acme
    url: tcp://db.example.test:5432
    owner: data
    purpose: Query
    uninspected: true
    tools: [{name: connect}]

pools:
  - name: support
    tenant: acme
    sensitivity: confidential
    <<: *small
    vcpus: 2
    disk: 2GiB
    cpu_isolation: core
    overcommit: 4
    ttl: 30m
    env: {MODE: test}
    tools: [tickets/*, mirror/get, db/connect]
    on_disconnect: keep_running
    workload_api: true
    exception_owner: support
    exception_purpose: Long jobs
    exception_expires: 2030-01-31T18:00:00Z
    artifacts: {paths: [/out], max_size: 8MiB, keep: 24h}
    tripwires:
      dns_tunnel: {action: pause, bytes: 2048, within: 1m}
      address_probe: {action: revoke, addresses: 5}
      denial_burst: {action: log, denials: 20}
      outbound_volume: {action: pause, bytes: 64MiB}
      canary: {action: revoke, variable: FAKE_TOKEN}
      pause_pool_after: 3
      pause_pool_within: 10m
  - {name: dense, tenant: acme, sensitivity: internal, <<: *small, warm: 2, park_after: 30s}
  - {name: gated, tenant: acme, sensitivity: restricted, <<: *small, require_drill: true}
---
version: 1
tenants:
  - name: globex
pools:
  - {name: defaults, tenant: globex, sensitivity: public, image: builtin:busybox}
