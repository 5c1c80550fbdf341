# Tests that boot the appliance, or need a device. docs/provisioning.md describes them.

APPLIANCE_TESTS = $(CARGO) test $(PROFILE) --locked $(PACKAGES) --test appliance -- --test-threads=1 --nocapture

.PHONY: test-appliance test-appliance-more test-board lint-appliance

test-appliance: dist/hibernal dist/hibernald dist/operators/ring-rust.wasm test-image
	scripts/install-appliance-tools disks emulator
	$(APPLIANCE_TESTS) first_boot::

test-appliance-more: dist/hibernal dist/hibernald dist/operators/ring-rust.wasm test-image
	scripts/install-appliance-tools disks emulator tunnel
	$(APPLIANCE_TESTS) loop_disks:: tunnel::

test-board: dist/hibernal dist/hibernald dist/operators/ring-rust.wasm
	BOARD_KUBECONFIG='$(abspath $(BOARD_KUBECONFIG))' BOARD_KEY='$(abspath $(BOARD_KEY))' $(APPLIANCE_TESTS) board::

# --all-targets leaves out a test that `cargo test` does not run.
lint: lint-appliance
lint-appliance:
	$(CARGO) clippy $(PROFILE) --locked $(PACKAGES) --test appliance -- -D warnings
