PREFIX ?= /usr/local
GO ?= go
TESTFLAGS ?=
LABFLAGS ?=

export PATH := $(CURDIR)/.cache/tools/bin:$(CURDIR)/lib/bulkhead:$(PATH):/usr/sbin:/sbin:$(CURDIR)/.cache/containerd/bin

.PHONY: build setup demo test test-lab lint generate bench install clean

build:
	CGO_ENABLED=0 $(GO) build -trimpath -ldflags=-s -o bin/ ./cmd/...

setup:
	@scripts/setup run

demo: setup build
	@scripts/as-root "run VMs, each in a cgroup and a network namespace of its own" scripts/demo

test:
	@scripts/setup test
	$(GO) mod download
	@scripts/as-root "test on real cgroups, network namespaces and VMs" \
		env GOMODCACHE="$$($(GO) env GOMODCACHE)" CI="$(CI)" $(GO) test -race -p 1 -timeout 20m $(TESTFLAGS) ./...

test-lab:
	@scripts/setup lab
	GO="$(GO)" deploy/lab/test $(LABFLAGS)

lint:
	@scripts/setup lint
	$(GO) vet ./...
	golangci-lint run
	shellcheck scripts/* deploy/lab/* .ci/run
	promtool check config deploy/prometheus/prometheus.yml
	promtool test rules deploy/prometheus/alerts_test.yml
	buf lint
	buf format --diff --exit-code
	$(GO) mod tidy -diff
	scripts/check-generated

generate:
	@scripts/setup lint
	buf generate

bench:
	$(GO) test -run '^$$' -bench . ./placement/... ./scheduler/...

install: setup build
	@scripts/install "$(PREFIX)" "$(DESTDIR)"

clean:
	rm -rf bin lib .cache
