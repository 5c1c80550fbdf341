apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/k3s/containerd/containerd.sock
cgroupDriver: systemd
clusterDNS: [10.43.0.10]
clusterDomain: cluster.local
failSwapOn: false
evictionHard: {imagefs.available: 5%, nodefs.available: 5%}
evictionMinimumReclaim: {imagefs.available: 10%, nodefs.available: 10%}
