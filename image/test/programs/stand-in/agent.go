package main

import (
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"strings"
)

// k3s's agent passes connections to this address on to a server.
const balancer = "127.0.0.1:6444"

// runAgent joins with k3s's token, K10HASH::node:PASSWORD, but by a kubelet's own TLS bootstrap.
func runAgent(s settings) {
	pin, password, _ := strings.Cut(strings.TrimPrefix(s.Token, "K10"), "::node:")
	server, authority := strings.TrimPrefix(s.Server, "https://"), agentDir+"server-ca.crt"
	await("the server's authority", func() error { return fetchAuthority(server, pin, authority) })
	go forward(must(net.Listen("tcp", balancer)), server)

	api := client{url: "https://" + balancer, authority: authority, token: password}
	own := kubeconfig(agentDir+"kubeproxy.kubeconfig", api.url, authority, map[string]string{"token": password})
	startNode(s, own, "bootstrap-kubeconfig="+own, "cert-dir="+agentDir+"pki")
	await("its Node", func() error { return api.send("GET", "/api/v1/nodes/"+s.NodeName, "") })
	notifyReady()
}

// fetchAuthority saves the last certificate of the server's chain, if the token pins it. Nothing is sent.
func fetchAuthority(server, pin, path string) error {
	connection, err := tls.Dial("tcp", server, &tls.Config{InsecureSkipVerify: true})
	if err != nil {
		return err
	}
	defer connection.Close()
	chain := connection.ConnectionState().PeerCertificates
	authority := certificatePEM(chain[len(chain)-1].Raw)
	if hash := fmt.Sprintf("%x", sha256.Sum256(authority)); hash != pin {
		return fmt.Errorf("its hash is %s, and the token has %s", hash, pin)
	}
	write(path, authority)
	return nil
}

func forward(listener net.Listener, server string) {
	for {
		near := must(listener.Accept())
		go func() {
			defer near.Close()
			if far, err := net.Dial("tcp", server); err == nil {
				go func() { _, _ = io.Copy(far, near); far.Close() }()
				_, _ = io.Copy(near, far)
			}
		}()
	}
}
