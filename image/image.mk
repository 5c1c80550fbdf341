# Disk images. docs/appliance.md describes these targets.

BOARD ?= x86_64
MACHINE = $(shell sed -n 's/^machine=//p' image/boards/$(BOARD)/settings)
ARCH = $(shell sed -n 's/^arch=//p' image/boards/$(BOARD)/settings)
# The parts of the stand-in for k3s are at hand only for this machine's own architecture.
ifeq ($(MACHINE),$(shell uname -m))
DEVICE_BUILD = native
DEVICE_PROGRAMS = $(NATIVE)
TEST_VARIANT = test-apiserver
else
DEVICE_BUILD = cross
DEVICE_PROGRAMS = $(HIBERNAL_CACHE)/target-cross/$(MACHINE)-unknown-linux-gnu/release
TEST_VARIANT = test-bare
endif

SHELL_SCRIPTS += $(shell grep -rlE '^.(!.*sh$$| shellcheck shell)' image rootfs-overlay)

.PHONY: image test-image test-image-parts cross known-board k3s-files device-tools test-aarch64

# k3s comes first, so that a build without it fails before the long part.
image: k3s-files $(DEVICE_BUILD) shipped
	image/debian/build $(BOARD) k3s $(DEVICE_PROGRAMS) dist/images/hibernal-$(BOARD).img

test-image: known-board $(DEVICE_BUILD) dist/hibernald dist/operators/reloader.wasm
	image/debian/build $(BOARD) $(TEST_VARIANT) $(DEVICE_PROGRAMS) dist/images/hibernal-$(BOARD)-$(TEST_VARIANT).img

# What test-image needs that does not depend on our programs.
test-image-parts: known-board
	image/test/parts
	image/debian/base $(ARCH) $(shell sed -n 's/^kernel_suite=//p' image/boards/$(BOARD)/settings)

cross: known-board
	image/cross-build $(MACHINE)

k3s-files: known-board
	image/k3s/fetch $(ARCH)

known-board:
	$(if $(MACHINE),@:,$(error unknown BOARD '$(BOARD)'; choose from $(notdir $(wildcard image/boards/*))))

# The tests of agent/device run the programs that it runs on a device.
check test: device-tools
device-tools:
	bash -c 'source image/lib.sh && need sqlite3:sqlite3 sfdisk:fdisk rauc:rauc mksquashfs:squashfs-tools'

test-aarch64: dist/hibernal dist/hibernald dist/operators/ring-rust.wasm tools
	$(MAKE) test-image BOARD=aarch64
	scripts/install-appliance-tools disks
	bash -c 'source image/lib.sh && need qemu-system-aarch64:qemu-system-arm ip:iproute2 /usr/share/AAVMF/AAVMF_CODE.fd:qemu-efi-aarch64'
	$(APPLIANCE_TESTS) aarch64::

include image/release.mk
