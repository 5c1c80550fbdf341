################################################################################
#
# k3s
#
################################################################################

K3S_VERSION = $(shell cat $(BR2_EXTERNAL_HIBERNAL_PATH)/../k3s/release)
K3S_SITE = https://github.com/k3s-io/k3s/releases/download/$(subst +,%2B,$(K3S_VERSION))
K3S_SOURCE = $(if $(BR2_aarch64),k3s-arm64,k3s)
K3S_EXTRA_DOWNLOADS = k3s-airgap-images-$(if $(BR2_aarch64),arm64,amd64).tar.zst
# The files' names are the same in every release.
K3S_DL_SUBDIR = k3s-$(K3S_VERSION)
K3S_LICENSE = Apache-2.0, others in the bundled programs and images

define K3S_EXTRACT_CMDS
	cp $(K3S_DL_DIR)/$(K3S_SOURCE) $(@D)/k3s
endef

define K3S_INSTALL_TARGET_CMDS
	$(INSTALL) -D -m 0755 $(@D)/k3s $(TARGET_DIR)/usr/bin/k3s
	$(INSTALL) -D -m 0644 $(K3S_DL_DIR)/$(K3S_EXTRA_DOWNLOADS) $(TARGET_DIR)/usr/share/k3s/images.tar.zst
endef

$(eval $(generic-package))
