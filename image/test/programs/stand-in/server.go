package main

import (
	"crypto/tls"
	"crypto/x509/pkix"
	"log"
	"os"
	"slices"
)

const (
	serverURL  = "https://127.0.0.1:6443"
	kineSocket = "/run/k3s/kine.sock"
	credDir    = dataDir + "/server/cred/"
	issuer     = "https://kubernetes.default.svc.cluster.local"
)

func runServer(s settings) {
	if s.Server != "" || s.ClusterInit {
		log.Fatal("there is no etcd here; use the role single or agent, or an image with k3s")
	}
	check(os.MkdirAll("/run/k3s", 0o700))
	check(os.RemoveAll(kineSocket))
	// k3s leaves compaction to the API server.
	start("kine", "--endpoint="+os.Getenv("K3S_DATASTORE_ENDPOINT"), "--listen-address=unix://"+kineSocket,
		"--metrics-bind-address=0", "--compact-interval=0s")
	await("kine", func() error { _, err := os.Stat(kineSocket); return err })
	startAPIServer(s)

	identify(credDir+"admin.kubeconfig", tlsDir+"client-admin", "system:admin", "system:masters")
	login := must(tls.LoadX509KeyPair(tlsDir+"client-admin.crt", tlsDir+"client-admin.key"))
	admin := client{url: serverURL, authority: tlsDir + "server-ca.crt", certificates: []tls.Certificate{login}}
	await("the API server", func() error { return admin.send("GET", "/readyz", "") })
	notifyReady()

	startControllers(s)
	if !s.DisableScheduler {
		own := identify(credDir+"scheduler.kubeconfig", tlsDir+"client-scheduler", "system:kube-scheduler")
		start("kube-scheduler", flags(nil, controllerFlags(own)...)...)
	}
	if s.DisableAgent {
		return
	}
	admin.apply(shareDir + "/manifests/rights.yaml")
	if !slices.Contains(s.Disable, "coredns") {
		admin.apply(shareDir + "/manifests/coredns.yaml")
	}
	identify(kubeletKubeconfig, agentDir+"client-kubelet", "system:node:"+s.NodeName, "system:nodes")
	serving := issue("server-ca", agentDir+"serving-kubelet", pkix.Name{CommonName: s.NodeName}, s.NodeName, s.NodeIP)
	startNode(s, identify(agentDir+"kubeproxy.kubeconfig", agentDir+"client-kube-proxy", "system:kube-proxy"),
		"client-ca-file="+tlsDir+"client-ca.crt", "tls-cert-file="+serving+".crt", "tls-private-key-file="+serving+".key")
}

func startAPIServer(s settings) {
	hosts := append([]string{"localhost", "127.0.0.1", "10.43.0.1", "kubernetes.default.svc", s.NodeIP}, s.TLSNames...)
	serving := issue("server-ca", tlsDir+"serving-kube-apiserver", pkix.Name{CommonName: "kube-apiserver"}, hosts...)
	proxy := issue("request-header-ca", tlsDir+"client-auth-proxy", pkix.Name{CommonName: "system:auth-proxy"})
	own := issue("client-ca", tlsDir+"client-kube-apiserver", pkix.Name{CommonName: "system:apiserver", Organization: []string{"system:masters"}})
	start("kube-apiserver", flags(s.APIServerArgs,
		"etcd-servers=unix://"+kineSocket,
		"secure-port=6443",
		"advertise-address="+s.NodeIP,
		"authorization-mode=Node,RBAC",
		"enable-admission-plugins=NodeRestriction",
		"anonymous-auth=false",
		"allow-privileged=true",
		"profiling=false",
		"enable-aggregator-routing=true",
		"service-cluster-ip-range=10.43.0.0/16",
		"api-audiences="+issuer+",k3s",
		"service-account-issuer="+issuer,
		"service-account-key-file="+tlsDir+"service.key",
		"service-account-signing-key-file="+tlsDir+"service.key",
		"token-auth-file="+write(credDir+"tokens.csv", []byte(s.AgentToken+",agent,agent,system:bootstrappers\n")),
		"client-ca-file="+tlsDir+"client-ca.crt",
		"tls-cert-file="+serving+".crt",
		"tls-private-key-file="+serving+".key",
		"kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname",
		"kubelet-certificate-authority="+tlsDir+"server-ca.crt",
		"kubelet-client-certificate="+own+".crt",
		"kubelet-client-key="+own+".key",
		"proxy-client-cert-file="+proxy+".crt",
		"proxy-client-key-file="+proxy+".key",
		"requestheader-client-ca-file="+tlsDir+"request-header-ca.crt",
		"requestheader-allowed-names=system:auth-proxy",
		"requestheader-username-headers=X-Remote-User",
		"requestheader-group-headers=X-Remote-Group",
		"requestheader-extra-headers-prefix=X-Remote-Extra-",
	)...)
}

// controllerFlags are common to the controller manager and the scheduler. On SQLite, k3s holds no election.
func controllerFlags(own string) []string {
	return []string{"kubeconfig=" + own, "authentication-kubeconfig=" + own, "authorization-kubeconfig=" + own,
		"bind-address=127.0.0.1", "leader-elect=false", "profiling=false"}
}

func startControllers(s settings) {
	own := identify(credDir+"controller.kubeconfig", tlsDir+"client-controller", "system:kube-controller-manager")
	// It would otherwise spend long on making an RSA key.
	serving := issue("server-ca", tlsDir+"kube-controller-manager/kube-controller-manager", pkix.Name{CommonName: "localhost"}, "localhost")
	start("kube-controller-manager", flags(s.ControllerArgs, append(controllerFlags(own),
		"controllers=*,tokencleaner",
		"use-service-account-credentials=true",
		"allocate-node-cidrs=true",
		"cluster-cidr="+pods,
		"root-ca-file="+tlsDir+"server-ca.crt",
		"service-account-private-key-file="+tlsDir+"service.key",
		"cluster-signing-cert-file="+tlsDir+"client-ca.crt",
		"cluster-signing-key-file="+tlsDir+"client-ca.key",
		"tls-cert-file="+serving+".crt",
		"tls-private-key-file="+serving+".key",
	)...)...)
}
