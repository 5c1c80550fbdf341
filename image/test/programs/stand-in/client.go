package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"sigs.k8s.io/yaml"
)

// client speaks to the API server, with a token or with certificates.
type client struct {
	url, authority, token string
	certificates          []tls.Certificate
}

func (c client) send(method, path, body string) error {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(c.authority)))
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, Certificates: c.certificates}, DisableKeepAlives: true}
	request := must(http.NewRequest(method, c.url+path, strings.NewReader(body)))
	request.Header.Set("Content-Type", "application/apply-patch+yaml")
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	}
	response, err := (&http.Client{Transport: transport, Timeout: time.Minute}).Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if answer, _ := io.ReadAll(response.Body); response.StatusCode >= 300 {
		return fmt.Errorf("%s: %.200s", response.Status, answer)
	}
	return nil
}

// apply applies each object in a file, all of whose kinds have a plural in -s.
func (c client) apply(file string) {
	for text := range strings.SplitSeq(string(must(os.ReadFile(file))), "\n---\n") {
		var object struct {
			APIVersion, Kind string
			Metadata         struct{ Name, Namespace string }
		}
		check(yaml.Unmarshal([]byte(text), &object))
		path := "/apis/" + object.APIVersion
		if object.APIVersion == "v1" {
			path = "/api/v1"
		}
		if object.Metadata.Namespace != "" {
			path += "/namespaces/" + object.Metadata.Namespace
		}
		path += "/" + strings.ToLower(object.Kind) + "s/" + object.Metadata.Name
		await(path, func() error { return c.send("PATCH", path+"?fieldManager=stand-in&force=true", text) })
	}
}
