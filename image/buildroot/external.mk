include $(sort $(wildcard $(BR2_EXTERNAL_HIBERNAL_PATH)/package/*/*.mk))
