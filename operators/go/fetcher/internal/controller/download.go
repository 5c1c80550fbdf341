package controller

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"time"

	fetcherv1 "hibernal.dev/operators/go/fetcher/api/v1"
)

const downloadTimeout = 30 * time.Second

// download saves the URL's content in a temporary folder, and returns that file's digest.
func download(ctx context.Context, spec fetcherv1.FetchSpec) (digest string, err error) {
	web := &http.Client{Timeout: downloadTimeout}
	if spec.Authorities != "" {
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM([]byte(spec.Authorities))
		web.Transport = &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, spec.URL, nil)
	if err != nil {
		return "", err
	}
	request.Close = true
	response, err := web.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s answered %s", spec.URL, response.Status)
	}

	folder, err := os.MkdirTemp("", "fetch-")
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(folder)) }()
	path := filepath.Join(folder, "content")
	if err := save(path, response.Body); err != nil {
		return "", err
	}
	content, err := os.ReadFile(path)
	return fmt.Sprintf("sha256:%x", sha256.Sum256(content)), err
}

// save gives the file its name only once it is whole.
func save(path string, content io.Reader) error {
	partial, err := os.CreateTemp(filepath.Dir(path), "partial-")
	if err != nil {
		return err
	}
	_, err = io.Copy(partial, content)
	if err = errors.Join(err, partial.Close()); err != nil {
		return err
	}
	return os.Rename(partial.Name(), path)
}
