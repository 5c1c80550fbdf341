# The shipped operators, the release archive, and the slow tests of authoring. docs/development.md describes them.

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
ARCHIVE := dist/hibernal-$(VERSION)-linux-$(shell uname -m).tar.gz
# With the other guests, so that cargo picks the features that it picked for them.
RELOADER = --locked $(GUESTS) -p reloader

SHELL_SCRIPTS += provisioning/release/archive

.PHONY: shipped reloader replicator replicator-native lint-reloader test-authoring test-install

dist: $(ARCHIVE)
$(ARCHIVE): dist/hibernald dist/hibernal docs/installation.md $(wildcard provisioning/release/*)
	provisioning/release/archive dist $@

shipped: dist/hibernald dist/operators/reloader.wasm dist/operators/replicator.wasm

dist/operators/reloader.wasm: reloader
	@$(call publish,$(WASM)/$(@F))

dist/operators/replicator.wasm: replicator
	@$(call publish,$(GO_OUT)/$(@F))

reloader:
	scripts/cargo-wasm build $(RELOADER)

replicator:
	GOOS=wasip1 GOARCH=wasm $(GO) build -trimpath -buildvcs=false -ldflags='-s -w' -o $(GO_OUT)/replicator.wasm ./replicator

# `make test` runs the replicator natively, which saves minutes of compiling.
test: dist/operators/reloader.wasm replicator-native
replicator-native:
	$(GO) build -trimpath -buildvcs=false -ldflags='-s -w' -o $(GO_OUT)/replicator ./replicator

lint: lint-reloader
lint-reloader:
	scripts/cargo-wasm clippy $(RELOADER) -- -D warnings

test-authoring: dist shipped tools
	$(CARGO_TEST) --test cli -- --ignored

# Installs the last commit as a user would, but unoptimised, and starts a project with what it installed.
test-install:
	root=$$(mktemp -d) && trap 'rm -rf "$$root"' EXIT && \
	CARGO_TARGET_DIR=$$root/target CARGO_PROFILE_DEV_DEBUG=false \
	  cargo install --debug --locked --root "$$root" --git "file://$(CURDIR)" hibernal hibernald && \
	"$$root/bin/hibernald" engine-id && "$$root/bin/hibernal" new --lang rust "$$root/example"
