# docs/development.md describes these targets. Each one installs the tools that it needs into the cache.

export HIBERNAL_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/hibernal
export CARGO_TARGET_DIR := $(HIBERNAL_CACHE)/target

CARGO ?= cargo
PROFILE ?= --release
PACKAGES ?= --workspace
# Most tests wait for a server, so a few more than the cores can run at once.
TEST_THREADS ?= 3
# Runs only the Rust tests whose names contain this.
TESTS ?=
# An error's backtrace is all tokio's, and would push its cause out of the end of a log. Panics keep theirs.
CARGO_TEST = RUST_LIB_BACKTRACE=$${RUST_LIB_BACKTRACE:-0} $(CARGO) test $(PROFILE) --locked $(PACKAGES) \
  --config scripts/checked.toml

NATIVE := $(CARGO_TARGET_DIR)/release
WASM := $(HIBERNAL_CACHE)/target-wasm/wasm32-wasip2/wasm
SMALL := $(HIBERNAL_CACHE)/target-small
GO_OUT := $(HIBERNAL_CACHE)/go-out
# With -trimpath, tests and vet reuse what operators/go/build.sh has compiled.
GO := CGO_ENABLED=0 go -C operators/go
PROGRAMS := --bins --examples
GUEST_PROGRAMS :=
GUESTS := -p hibernal-operator -p ring-rust -p probe
SHELL_SCRIPTS = .ci/run $(shell grep -rlE '^.(!.*sh$$| shellcheck shell)' scripts operators)

FIXTURES := hw-tests/fixtures/tally hw-tests/fixtures/stamper
GO_PROGRAMS := $(FIXTURES) image/test/programs
# The tests that start no server and run no built program.
UNIT_TESTS := --lib --bins $(addprefix --test=,egress file guests manifests placement pressure reader schedule store)

# Puts a file at the target by renaming, because the old one may be running.
publish = mkdir -p $(@D) && { cmp -s $(1) $@ || { cp $(1) $@.$$$$ && mv $@.$$$$ $@; }; }

.PHONY: dist check test test-disk-faults soak fuzz lint reference demo bench bench-quick baselines tools native rust-guests go-guest fetcher fixtures
.NOTPARALLEL:

dist: dist/hibernald dist/hibernal dist/operators/ring-rust.wasm dist/operators/ring-go.wasm

dist/hibernald dist/hibernal: native
	@$(call publish,$(NATIVE)/$(@F))

dist/operators/ring-rust.wasm: rust-guests
	@$(call publish,$(WASM)/$(@F))

dist/operators/ring-go.wasm: go-guest
	@$(call publish,$(GO_OUT)/$(@F))

# Whichever programs are built, cargo picks features for all the packages. So nothing builds twice.
native:
	$(CARGO) build $(PROFILE) --locked $(PACKAGES) $(PROGRAMS)

rust-guests:
	scripts/cargo-wasm build --locked $(GUESTS) $(GUEST_PROGRAMS)

go-guest:
	operators/go/build.sh wasm $(GO_OUT)/ring-go.wasm

# A Go operator as kubebuilder lays one out, for the tests.
fetcher:
	GOOS=wasip1 GOARCH=wasm $(GO) build -trimpath -buildvcs=false -ldflags='-s -w' -o $(GO_OUT)/fetcher.wasm ./fetcher/cmd

# The tests build these themselves, where there is no network.
fixtures:
	for fixture in $(FIXTURES); do go -C $$fixture mod download || exit; done

tools:
	scripts/install-tools control-plane kubectl

check: lint
	$(CARGO_TEST) --no-fail-fast $(UNIT_TESTS) -- $(TESTS)
	$(GO) test -trimpath -vet=off ./...

test: dist fetcher fixtures tools
	scripts/install-registry
	$(CARGO_TEST) --no-fail-fast -- --test-threads=$(TEST_THREADS) $(TESTS)
	$(GO) test -trimpath -vet=off ./...

# These mount a disk of their own, and so need root.
AS_ROOT = PATH="$$PATH:/usr/sbin" unshare --mount env $(CARGO_TEST) --test host -- --ignored --nocapture --test-threads=1

test-disk-faults: dist tools
	$(AS_ROOT) disk_faults::

soak: dist tools
	SEED='$(SEED)' MINUTES='$(MINUTES)' $(AS_ROOT) soak::

fuzz:
	scripts/fuzz env $(CARGO_TEST)

# Writes what the tests of this name compare with.
reference:
	UPDATE_REFERENCE=1 $(CARGO_TEST) --bins -- the_reference_is_current

# In a folder of its own, clippy can run beside a build.
lint: export CARGO_TARGET_DIR := $(HIBERNAL_CACHE)/target-lint
lint:
	cargo fmt --all --check
	$(CARGO) clippy $(PROFILE) --locked $(PACKAGES) --all-targets -- -D warnings
	scripts/cargo-wasm clippy --locked $(GUESTS) -- -D warnings
	@unformatted=$$(gofmt -l agent operators $(GO_PROGRAMS)) && { [ -z "$$unformatted" ] || ! echo "run gofmt -w on $$unformatted"; }
	$(GO) vet -trimpath ./...
	GOOS=wasip1 GOARCH=wasm $(GO) vet -trimpath -tags=ossignal ./...
	go vet agent/sandbox/src/go/fixture/main.go
	for module in $(GO_PROGRAMS); do CGO_ENABLED=0 go -C $$module vet -trimpath ./... || exit; done
	scripts/install-tools shellcheck
	$(HIBERNAL_CACHE)/bin/shellcheck --external-sources $(SHELL_SCRIPTS)

demo:
	@[ -e $(NATIVE)/hibernald ] || echo "The first run compiles wasmtime and hibernald, which takes about 10 minutes on two \
	fast cores, and is kept in $(HIBERNAL_CACHE). Later runs start at once."
	@$(MAKE) --no-print-directory dist/hibernald dist/operators/ring-rust.wasm tools \
	  PROGRAMS='--bin hibernald --bin demo' GUEST_PROGRAMS='--bin ring-rust'
	@$(NATIVE)/demo $(DEMO_FLAGS)

bench-quick: BENCH_FLAGS += --quick
bench bench-quick: dist tools baselines
	$(NATIVE)/bench $(BENCH_FLAGS)

# What the benchmark runs natively, and its own workload. The guests' profile builds for size.
baselines: dist
	operators/go/build.sh native $(NATIVE)/ring-go
	CARGO_TARGET_DIR=$(SMALL) $(CARGO) build --locked --config operators/rust/wasm.toml --profile wasm -p ring-rust
	strip -o $(NATIVE)/ring-rust-small $(SMALL)/wasm/ring-rust
	mkdir -p $(HIBERNAL_CACHE)/workload
	cp hw-tests/fixtures/workload/* $(NATIVE)/ring-go dist/operators/ring-go.wasm $(HIBERNAL_CACHE)/workload

include operators/operators.mk
include image/image.mk
include hw-tests/appliance.mk
