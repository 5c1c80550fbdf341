################################################################################
#
# hibernald
#
################################################################################

HIBERNALD_SITE = $(BR2_EXTERNAL_HIBERNAL_PATH)/../..
HIBERNALD_SITE_METHOD = local
HIBERNALD_LICENSE = Apache-2.0
HIBERNALD_OVERRIDE_SRCDIR_RSYNC_EXCLUSIONS = --exclude=/dist --exclude=/target
HIBERNALD_PROGRAMS = hibernald hibernal-device
HIBERNALD_CARGO_BUILD_OPTS = $(addprefix --package=,$(HIBERNALD_PROGRAMS))
# Buildroot lets the caller's own setting through.
HIBERNALD_CARGO_ENV = CARGO_TARGET_DIR=$(@D)/target
HIBERNALD_OUTPUT = $(@D)/target/$(RUSTC_TARGET_NAME)/$(if $(BR2_ENABLE_DEBUG),debug,release)

# Buildroot vendors crates only for a source that it downloads. Cargo.lock pins these by hash.
define HIBERNALD_FETCH_CRATES
	cd $(@D) && $(TARGET_MAKE_ENV) $(PKG_CARGO_ENV) cargo fetch --locked
endef
HIBERNALD_PRE_BUILD_HOOKS += HIBERNALD_FETCH_CRATES

define HIBERNALD_INSTALL_TARGET_CMDS
	$(INSTALL) -D -m 0755 -t $(TARGET_DIR)/usr/bin $(addprefix $(HIBERNALD_OUTPUT)/,$(HIBERNALD_PROGRAMS))
endef

# The ids are those of the Debian base, so that either can use the other's data partition.
define HIBERNALD_USERS
	hibernal 900 hibernal 900 * - - - hibernald
endef

$(eval $(cargo-package))
