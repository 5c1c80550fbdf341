// This file leads requests for the API server to the operator's gateway.

package http

import (
	"runtime"
	"strings"
)

const hibernalGateway = "127.96.0.1:80"

// hibernalRoute sends a request for the API server as plain HTTP, because the way to the gateway lies in the host's
// memory. It leaves any other request as it is.
func hibernalRoute(req *Request) *Request {
	if req.URL == nil || req.Header == nil {
		return req
	}
	switch strings.TrimSuffix(req.URL.Host, ":443") {
	case hibernalGateway, "127.96.0.1", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local":
	default:
		return req
	}
	routed, url := *req, *req.URL
	routed.URL, url.Scheme, url.Host = &url, "http", hibernalGateway
	if strings.HasPrefix(url.Path, "/apis/coordination.k8s.io/") && hibernalIsElecting() {
		routed.Header = req.Header.Clone()
		routed.Header.Set("Hibernal-Election", "true")
	}
	return &routed
}

// hibernalIsElecting is whether client-go's leader election is among the callers.
func hibernalIsElecting() bool {
	var stack [64]uintptr
	frames := runtime.CallersFrames(stack[:runtime.Callers(3, stack[:])])
	for more := true; more; {
		var frame runtime.Frame
		if frame, more = frames.Next(); strings.HasPrefix(frame.Function, "k8s.io/client-go/tools/leaderelection.") {
			return true
		}
	}
	return false
}
