package main

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	agentDir          = dataDir + "/agent/"
	kubeletKubeconfig = agentDir + "kubelet.kubeconfig"
	containerdSocket  = "/run/k3s/containerd/containerd.sock"
)

// startNode starts what runs Pods. Each node's Pods are on a bridge of its own, which no other node reaches.
func startNode(s settings, proxyKubeconfig string, kubeletFlags ...string) {
	// Flannel would stop k3s if its interface were missing.
	address := must(must(net.InterfaceByName(s.FlannelIface)).Addrs())[0].(*net.IPNet).IP.String()
	if s.NodeIP != "" {
		address = s.NodeIP
	}
	check(exec.Command("modprobe", "--all", "nf_conntrack", "iptable_nat").Run())
	start("containerd", "--config", shareDir+"/containerd.toml")
	await("containerd", func() error { _, err := ctr("version"); return err })
	for _, archive := range must(filepath.Glob(agentDir + "images/*.tar")) {
		importImages(archive)
	}
	check(os.MkdirAll(agentDir+"etc/kubelet.conf.d", 0o700))
	start("kubelet", flags(s.KubeletArgs, append(kubeletFlags,
		"config="+shareDir+"/kubelet.yaml",
		"config-dir="+agentDir+"etc/kubelet.conf.d",
		"kubeconfig="+kubeletKubeconfig,
		"hostname-override="+s.NodeName,
		"node-ip="+address,
		"resolv-conf="+s.ResolvConf,
	)...)...)
	start("kube-proxy", flags(nil,
		"kubeconfig="+proxyKubeconfig,
		"hostname-override="+s.NodeName,
		"proxy-mode=iptables",
		"cluster-cidr="+pods,
		"healthz-bind-address=127.0.0.1",
		"conntrack-max-per-core=0",
		"conntrack-tcp-timeout-established=0s",
		"conntrack-tcp-timeout-close-wait=0s",
	)...)
}

func ctr(arguments ...string) (string, error) {
	printed, err := exec.Command("ctr", append([]string{"--address", containerdSocket, "--namespace=k8s.io"}, arguments...)...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%w: %s", err, printed)
	}
	return string(printed), nil
}

// importImages labels what it imports, as k3s does.
func importImages(archive string) {
	for line := range strings.Lines(must(ctr("images", "import", archive))) {
		if name, found := strings.CutPrefix(line, "unpacking "); found {
			must(ctr("images", "label", strings.Fields(name)[0], "io.cattle.k3s.pinned=pinned"))
		}
	}
}
