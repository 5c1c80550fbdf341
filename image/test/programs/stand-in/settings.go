package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"
)

// settings are those of k3s that the stand-in follows.
type settings struct {
	NodeName         string   `json:"node-name"`
	NodeIP           string   `json:"node-ip"`
	Server           string   `json:"server"`
	Token            string   `json:"token"`
	AgentToken       string   `json:"agent-token"`
	ClusterInit      bool     `json:"cluster-init"`
	FlannelIface     string   `json:"flannel-iface"`
	ResolvConf       string   `json:"resolv-conf"`
	TLSNames         []string `json:"tls-san"`
	Disable          []string `json:"disable"`
	DisableAgent     bool     `json:"disable-agent"`
	DisableScheduler bool     `json:"disable-scheduler"`
	APIServerArgs    []string `json:"kube-apiserver-arg"`
	ControllerArgs   []string `json:"kube-controller-manager-arg"`
	KubeletArgs      []string `json:"kubelet-arg"`
}

// readSettings reads config.yaml and then its drop-ins, where a later value replaces an earlier one.
func readSettings(folder string) (all settings) {
	dropIns := must(filepath.Glob(folder + "/config.yaml.d/*.yaml"))
	for _, path := range append([]string{folder + "/config.yaml"}, dropIns...) {
		check(yaml.Unmarshal(must(os.ReadFile(path)), &all))
	}
	return all
}

// flags makes a part's command line. A given flag replaces a default of the same name.
func flags(given []string, defaults ...string) (all []string) {
	isReplaced := func(flag string) bool {
		name, _, _ := strings.Cut(flag, "=")
		return slices.ContainsFunc(given, func(other string) bool { return strings.HasPrefix(other, name+"=") })
	}
	for _, flag := range slices.Concat(slices.DeleteFunc(defaults, isReplaced), given) {
		all = append(all, "--"+flag)
	}
	return all
}
