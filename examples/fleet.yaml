# Two tenants and their pools. docs/fleet-file.md describes every key.
#
#   bulkhead validate -f examples/fleet.yaml
#   bulkhead apply -f examples/fleet.yaml --dry-run
#   bulkhead policy check -f examples/fleet.yaml --pool acme/support --param ticket=41 \
#     GET https://tickets.example.test/tickets/41

# Top-level keys that start with "x-" are ignored, which makes them a home for anchors.
x-small: &small
  image: builtin:busybox # or an OCI reference or layout, which apply pins by digest
  vcpus: 1
  memory: 128MiB

tenants:
  - name: acme
    quota:
      sessions: 200
      vcpus: 400
      memory: 512GiB
  - name: globex # no quota, so no limit

# A session reaches only the tools that its pool is granted.
destinations:
  - name: tickets
    tenant: acme
    url: https://tickets.example.test
    owner: support-platform
    purpose: Read the ticket that the agent works on
    # The name of a secret. Its value is stored apart: bulkhead secret put acme/tickets-token
    credential: {secret: tickets-token, as: bearer}
    tools:
      - name: read-ticket
        method: GET
        path: /tickets/{ticket} # the session's own param, as in --param ticket=41
    # validate and apply refuse the file if one of these comes out otherwise.
    expect:
      - {allow: GET /tickets/41, params: {ticket: 41}}
      - {deny: GET /tickets/42, params: {ticket: 41}}
      - {deny: GET /tickets, params: {ticket: 41}}

  - name: packages
    tenant: acme
    url: https://packages.example.test
    owner: build-platform
    purpose: Download dependencies
    # Private and loopback ranges that this host may resolve to.
    private_ranges: [127.0.0.0/8]
    tools:
      - name: download
        method: GET
        path: /simple/**

pools:
  - name: support
    tenant: acme
    sensitivity: internal
    <<: *small
    cpu_isolation: core # no unrelated session shares a physical core
    overcommit: 4 # sessions of one group may put 4 vCPUs on a hardware thread
    ttl: 30m
    tools:
      - tickets/read-ticket
      - packages/download

  - name: research
    tenant: globex
    sensitivity: internal
    <<: *small

  # Runs only on nodes that are "restricted" themselves.
  - name: payroll
    tenant: globex
    sensitivity: restricted
    <<: *small
