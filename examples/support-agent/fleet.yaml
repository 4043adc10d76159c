# A pool for an agent that works on one support ticket. README.md says how to run it.

tenants:
  - name: shop

destinations:
  - name: helpdesk
    tenant: shop
    url: http://helpdesk.example.test:8041
    owner: support-platform
    purpose: Read the ticket that the agent works on
    # Only for this example, whose help desk is on loopback and whose image has no modern TLS.
    # A real one has an https url and a credential, as in ../fleet.yaml.
    plain_http: true
    private_ranges: [127.0.0.1]
    tools:
      - {name: read-ticket, method: GET, path: "/tickets/{ticket}"}
      - {name: read-attachment, method: GET, path: "/tickets/{ticket}/attachment.zip"}
    expect:
      - {allow: GET /tickets/41, params: {ticket: 41}}
      - {deny: GET /tickets/42, params: {ticket: 41}}

pools:
  - name: support-agent
    tenant: shop
    sensitivity: internal
    image: builtin:busybox
    memory: 128MiB
    ttl: 10m
    tools: [helpdesk/read-ticket, helpdesk/read-attachment]
    # All that outlives the VM, besides its log.
    artifacts:
      paths: [/work/fix.patch, /work/reports]
      max_size: 1MiB
      keep: 24h
