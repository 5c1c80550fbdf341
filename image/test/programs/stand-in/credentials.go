package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"time"
)

const tlsDir = dataDir + "/server/tls/"

func write(path string, content []byte) string {
	check(os.MkdirAll(filepath.Dir(path), 0o700))
	check(os.WriteFile(path, content, 0o600))
	return path
}

func certificatePEM(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

// issue writes stem.crt, with the authority's after it, and stem.key. As in k3s, it starts an hour before the clock.
func issue(authority, stem string, subject pkix.Name, hosts ...string) string {
	issuer := must(tls.LoadX509KeyPair(tlsDir+authority+".crt", tlsDir+authority+".key"))
	leaf := &x509.Certificate{
		Subject:     subject,
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().AddDate(1, 0, 0),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth, x509.ExtKeyUsageServerAuth},
	}
	for _, host := range hosts {
		if address := net.ParseIP(host); address != nil {
			leaf.IPAddresses = append(leaf.IPAddresses, address)
		} else {
			leaf.DNSNames = append(leaf.DNSNames, host)
		}
	}
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	der := must(x509.CreateCertificate(rand.Reader, leaf, issuer.Leaf, &key.PublicKey, issuer.PrivateKey))
	write(stem+".key", pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: must(x509.MarshalECPrivateKey(key))}))
	write(stem+".crt", append(certificatePEM(der), certificatePEM(issuer.Leaf.Raw)...))
	return stem
}

// identify issues a client's certificate, and writes a kubeconfig with it.
func identify(path, stem, user string, groups ...string) string {
	issue("client-ca", stem, pkix.Name{CommonName: user, Organization: groups})
	login := map[string]string{"client-certificate": stem + ".crt", "client-key": stem + ".key"}
	return kubeconfig(path, serverURL, tlsDir+"server-ca.crt", login)
}

func kubeconfig(path, server, authority string, login map[string]string) string {
	entry := func(kind string, content map[string]string) []any {
		return []any{map[string]any{"name": "local", kind: content}}
	}
	return write(path, must(json.Marshal(map[string]any{
		"apiVersion":      "v1",
		"kind":            "Config",
		"current-context": "local",
		"clusters":        entry("cluster", map[string]string{"server": server, "certificate-authority": authority}),
		"contexts":        entry("context", map[string]string{"cluster": "local", "user": "local"}),
		"users":           entry("user", login),
	})))
}
