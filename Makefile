PREFIX ?= /usr/local
GO ?= go
VERSION ?= $(shell scripts/version)
ARCHES ?= amd64 arm64
TESTFLAGS ?=
LABFLAGS ?=
SCALEFLAGS ?=
BENCHFLAGS ?=
CHAOS_RUNS ?= 6
CHAOS_SEED ?=
FUZZTIME ?= 30s
FUZZ ?= .

export PATH := $(CURDIR)/.cache/tools/bin:$(CURDIR)/.cache/nomad/bin:$(CURDIR)/lib/bulkhead:$(PATH):/usr/sbin:/sbin:$(CURDIR)/.cache/containerd/bin

.PHONY: build setup demo demo-nomad test test-long test-lab test-units chaos fuzz lint generate samples baseline bench microbench scale install dist test-dist clean

build_flags = -trimpath -ldflags='-s -X github.com/bulkhead-fleet/bulkhead/internal/release.stamped=$(VERSION)'

build:
	CGO_ENABLED=0 $(GO) build $(build_flags) -o bin/ ./cmd/...

setup:
	@scripts/setup run

demo: setup build
	@scripts/as-root "run VMs, each in a cgroup and a network namespace of its own" scripts/demo

demo-nomad: setup build
	@scripts/setup nomad
	@scripts/as-root "run Nomad and VMs, in namespaces of their own" scripts/demo-nomad

# The slowest package goes first, so that all the others run beside it. Vet is left to lint.
test:
	@scripts/setup test
	$(GO) mod download
	@scripts/as-root "test on real cgroups, network namespaces and VMs" \
		env GOMODCACHE="$$($(GO) env GOMODCACHE)" CI="$(CI)" $(GO) test -race -vet=off -p 2 -timeout 30m $(TESTFLAGS) ./internal/e2e ./...

test-long:
	@scripts/setup test
	@scripts/setup shells
	$(GO) mod download
	@scripts/as-root "test on real cgroups, network namespaces and VMs" \
		env GOMODCACHE="$$($(GO) env GOMODCACHE)" CI=true BULKHEAD_LONG=1 $(GO) test -race -vet=off -p 1 -parallel 1 -timeout 60m \
		$(TESTFLAGS) ./nodeagent/internal/vm ./internal/cli ./internal/e2e ./bench/scale
	$(MAKE) bench BENCHFLAGS=-quick
	for os in darwin windows; do GOOS=$$os $(GO) build ./api/... ./identity/... || exit; done

test-lab:
	@scripts/setup lab
	GO="$(GO)" deploy/lab/test $(LABFLAGS)

chaos:
	@scripts/setup test
	$(GO) mod download
	@scripts/as-root "run servers in network namespaces, and cut them apart" \
		env GOMODCACHE="$$($(GO) env GOMODCACHE)" CI=true CHAOS_RUNS="$(CHAOS_RUNS)" CHAOS_SEED="$(CHAOS_SEED)" \
		$(GO) test -race -v -count 1 -timeout 0 $(TESTFLAGS) ./internal/chaos

fuzz:
	GO="$(GO)" scripts/fuzz "$(FUZZTIME)" "$(FUZZ)"

test-units: build
	@scripts/setup lab
	deploy/lab/run --timeout 20m -- deploy/lab/units

# Without cgo, as the programs are built.
lint:
	@scripts/setup lint
	CGO_ENABLED=0 $(GO) vet ./...
	CGO_ENABLED=0 golangci-lint run
	shellcheck $$(find examples -name '*.sh') scripts/* deploy/lab/* deploy/debian/p* $$(find internal/e2e/testdata/machine -type f) .ci/run
	.cache/console/node_modules/.bin/tsc -p scheduler/internal/console
	.cache/console/node_modules/.bin/eslint --max-warnings 0 scheduler/internal/console
	.cache/console/node_modules/.bin/eslint --max-warnings 0 -c scheduler/internal/console/eslint.config.js internal/e2e/testdata/e2b
	.cache/ruff/bin/ruff check --no-cache internal/e2e/testdata/e2b
	promtool check config deploy/prometheus/prometheus.yml
	promtool test rules deploy/prometheus/alerts_test.yml
	buf lint
	buf format --diff --exit-code
	$(GO) mod tidy -diff
	scripts/check-generated
	scripts/compat check

generate:
	@scripts/setup lint
	buf generate
	scripts/generate-api-reference
	BULKHEAD_GENERATE=1 $(GO) test -count 1 -run '^TestGenerated' ./internal/fleetfile ./internal/cli

# Stores a sample of each format whose version has none.
samples:
	BULKHEAD_SAMPLES=1 $(GO) test -count 1 -run '^TestSample' ./...

# Only for a release: docs/compatibility.md.
baseline:
	@scripts/setup lint
	scripts/compat renew

bench:
	@scripts/setup bench
	$(GO) mod download
	@scripts/as-root "run VMs and peers such as Nomad, in namespaces of their own" \
		env GOMODCACHE="$$($(GO) env GOMODCACHE)" CGO_ENABLED=0 $(GO) run ./bench $(BENCHFLAGS)

microbench:
	$(GO) test -run '^$$' -bench . ./placement/... ./scheduler/...

scale:
	$(GO) run ./bench/scale $(SCALEFLAGS)

install: setup build
	@scripts/install "$(PREFIX)" "$(DESTDIR)"

dist: build
	for arch in $(ARCHES); do CGO_ENABLED=0 GOARCH=$$arch $(GO) build $(build_flags) -o .cache/dist/$$arch/ ./cmd/... || exit; done
	@scripts/dist "$(VERSION)" $(ARCHES)

test-dist:
	@scripts/setup test
	$(MAKE) dist ARCHES=amd64
	@scripts/as-root "install Bulkhead and run VMs, on throw-away hosts in namespaces of their own" \
		env GOMODCACHE="$$($(GO) env GOMODCACHE)" CI=true BULKHEAD_DIST="$(CURDIR)/dist" \
		$(GO) test -count 1 -vet=off -timeout 60m -run '^TestDist' $(TESTFLAGS) ./internal/e2e

clean:
	rm -rf bin lib dist .cache
