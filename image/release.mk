# What people download. docs/boards.md describes these targets.

BOARDS ?= $(notdir $(wildcard image/boards/*))
VARIANT ?= k3s
release_image = dist/images/hibernal-$(1)$(if $(filter-out k3s,$(VARIANT)),-$(VARIANT)).img

.PHONY: release release-image

# The images come first, so that a build without k3s fails before the long part.
release:
	for board in $(BOARDS); do $(MAKE) release-image BOARD=$$board || exit; done
	$(MAKE) dist/hibernal dist/hibernald
	image/release dist/release dist $(foreach board,$(BOARDS),$(call release_image,$(board)))

ifeq ($(VARIANT),k3s)
release-image: image
else
release-image: known-board $(DEVICE_BUILD) dist/hibernald dist/operators/reloader.wasm
	image/debian/build $(BOARD) $(VARIANT) $(DEVICE_PROGRAMS) $(call release_image,$(BOARD))
endif
