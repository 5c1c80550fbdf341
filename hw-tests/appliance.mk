# Tests that boot the appliance, or need a device. docs/development.md describes them.

APPLIANCE_TESTS = $(CARGO_TEST) --test appliance -- --test-threads=1 --nocapture

.PHONY: node-image test-fleet test-node test-footprint test-peripherals
.PHONY: test-hw test-appliance test-appliance-more test-power-cuts test-updates test-board test-getting-started lint-appliance

SHELL_SCRIPTS += hw-tests/getting-started

test-appliance: dist/hibernal dist/hibernald dist/operators/ring-rust.wasm test-image
	scripts/install-appliance-tools disks emulator
	$(APPLIANCE_TESTS) first_boot::

test-appliance-more: dist/hibernal dist/hibernald dist/operators/ring-rust.wasm test-image
	scripts/install-appliance-tools disks emulator tunnel
	$(APPLIANCE_TESTS) loop_disks:: tunnel::

test-power-cuts: dist/hibernal dist/hibernald dist/operators/ring-rust.wasm test-image
	scripts/install-appliance-tools disks emulator updates
	PHASES='$(PHASES)' SEED='$(SEED)' $(APPLIANCE_TESTS) power_cuts::

test-updates: dist/hibernal dist/hibernald dist/operators/ring-rust.wasm test-image
	scripts/install-appliance-tools disks emulator updates
	$(APPLIANCE_TESTS) updates:: rollback::

# With K3S_DIR these boot the real k3s, inside QEMU alone.
node-image test-fleet test-node test-footprint test-peripherals: export IMAGE_VARIANT = $(if $(K3S_DIR),test-k3s,test-apiserver)

node-image: dist/hibernal dist/hibernald dist/operators/ring-rust.wasm
	$(MAKE) test-image TEST_VARIANT=$(IMAGE_VARIANT)
	scripts/install-appliance-tools disks emulator updates

test-node: node-image
	$(APPLIANCE_TESTS) node:: joining::

test-fleet: node-image tools
	$(CARGO_TEST) --test cli --test fleet -- --include-ignored --test-threads=1 --nocapture rollouts:: inventory:: administration::
	$(APPLIANCE_TESTS) administration:: offline::
# The first release's image has a stand-in, and cannot be updated to one with k3s.
ifndef K3S_DIR
	scripts/build-released 33794a9
	$(APPLIANCE_TESTS) released::
endif

test-footprint: node-image dist/operators/ring-go.wasm
	MINUTES='$(MINUTES)' $(APPLIANCE_TESTS) footprint::

test-peripherals: node-image
	image/check dist/images/hibernal-x86_64-$(IMAGE_VARIANT).img
	$(APPLIANCE_TESTS) peripherals::

test-getting-started: tools
	scripts/install-appliance-tools disks emulator updates
	PATH="$(HIBERNAL_CACHE)/bin:$$PATH:/usr/sbin" hw-tests/getting-started

# The long runs, one machine at a time.
test-hw:
	$(MAKE) test-appliance
	$(MAKE) test-appliance-more
	$(MAKE) test-updates
	$(MAKE) test-power-cuts
	$(MAKE) test-node
	$(MAKE) test-fleet
	$(MAKE) test-peripherals

test-board: dist/hibernal dist/hibernald dist/operators/ring-rust.wasm
	BOARD_KUBECONFIG='$(abspath $(BOARD_KUBECONFIG))' BOARD_KEY='$(abspath $(BOARD_KEY))' $(APPLIANCE_TESTS) board::

# --all-targets leaves out a test that `cargo test` does not run.
lint: lint-appliance
lint-appliance:
	$(CARGO) clippy $(PROFILE) --locked $(PACKAGES) --test appliance -- -D warnings
