version: "2"
run:
  timeout: 15m
  allow-serial-runners: true
  build-tags: [lab]
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
    - zerologlint
  settings:
    errcheck:
      exclude-functions:
        # A failed write to a terminal or a buffer has nowhere to be reported.
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      rules:
        scheduler:
          files: ["**/scheduler/**"]
          deny:
            - pkg: github.com/bulkhead-fleet/bulkhead/nodeagent
              desc: the daemons never import each other
            - pkg: github.com/bulkhead-fleet/bulkhead/gateway
              desc: the daemons never import each other
        nodeagent:
          files: ["**/nodeagent/**"]
          deny:
            - pkg: github.com/bulkhead-fleet/bulkhead/scheduler
              desc: the daemons never import each other
            - pkg: github.com/bulkhead-fleet/bulkhead/gateway
              desc: the daemons never import each other
        gateway:
          files: ["**/gateway/**"]
          deny:
            - pkg: github.com/bulkhead-fleet/bulkhead/scheduler
              desc: the daemons never import each other
            - pkg: github.com/bulkhead-fleet/bulkhead/nodeagent
              desc: the daemons never import each other
        shared:
          files: ["**/api/**", "**/identity/**", "**/internal/fleet/**", "**/internal/lease/**", "**/internal/pki/**", "**/internal/policy/**", "**/internal/tunnel/**", "**/internal/uplink/**"]
          deny:
            - pkg: github.com/bulkhead-fleet/bulkhead/scheduler
              desc: shared packages sit below the daemons
            - pkg: github.com/bulkhead-fleet/bulkhead/nodeagent
              desc: shared packages sit below the daemons
            - pkg: github.com/bulkhead-fleet/bulkhead/gateway
              desc: shared packages sit below the daemons
        portable:
          files: ["**/api/**", "**/identity/**", "**/internal/transport/**", "!$test"]
          deny:
            - pkg: golang.org/x/sys
              desc: the client and the verifier build for macOS and Windows too
            - pkg: syscall
              desc: the client and the verifier build for macOS and Windows too
        placement:
          files: ["**/placement/**", "!$test"]
          list-mode: strict
          # Decisions are pure: no I/O, no clock, no Raft.
          allow: [cmp, errors, fmt, iter, maps, math, slices, sort, strconv, strings]
        guest:
          files: ["**/nodeagent/guest/**", "**/guestproto/**", "**/internal/archive/**", "!$test"]
          deny:
            - pkg: net/http
              desc: every boot loads the guest, so it stays small
            - pkg: google.golang.org/protobuf
              desc: every boot loads the guest, so it stays small
  exclusions:
    rules:
      # A deferred Close is clean-up. Where its error matters, the code calls Close itself.
      - linters: [errcheck]
        source: '^\s*defer .*\.Close\(\)'
formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes: [github.com/bulkhead-fleet/bulkhead]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
