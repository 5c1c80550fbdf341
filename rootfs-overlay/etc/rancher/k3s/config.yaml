# Defaults for a small board. What differs between devices is written to config.yaml.d at each boot.
disable: [traefik, servicelb, metrics-server]
disable-cloud-controller: true
disable-helm-controller: true
write-kubeconfig: /run/k3s/admin.yaml
resolv-conf: /run/systemd/resolve/resolv.conf
prefer-bundled-bin: true
kube-apiserver-arg:
  - profiling=false
kubelet-arg:
  # The default is on the read-only root.
  - volume-plugin-dir=/var/lib/kubelet/volume-plugins
  # An offline device cannot pull a deleted image again.
  - image-gc-high-threshold=100
  - container-log-max-size=1Mi
  - container-log-max-files=2
