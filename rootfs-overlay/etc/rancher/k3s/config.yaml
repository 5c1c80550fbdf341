# What both `k3s server` and `k3s agent` get. The rest is written to config.yaml.d before each start.
resolv-conf: /etc/rancher/k3s/resolv.conf
prefer-bundled-bin: true
kubelet-arg:
  # The default is on the read-only root.
  - volume-plugin-dir=/var/lib/kubelet/volume-plugins
  # An offline device cannot pull a deleted image again.
  - image-gc-high-threshold=100
  - container-log-max-size=1Mi
  - container-log-max-files=2
