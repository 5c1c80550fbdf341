// The program in the test image's container image. It is the Pods' sandbox, and with an address it is also a web server
// that answers /NAME with that name's addresses.
package main

import (
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
)

func lookUp(answer http.ResponseWriter, request *http.Request) {
	addresses, err := net.DefaultResolver.LookupHost(request.Context(), strings.TrimPrefix(request.URL.Path, "/"))
	if err != nil {
		http.Error(answer, err.Error(), http.StatusNotFound)
		return
	}
	fmt.Fprint(answer, strings.Join(addresses, " "))
}

func main() {
	if len(os.Args) > 1 {
		go func() { log.Fatal(http.ListenAndServe(os.Args[1], http.HandlerFunc(lookUp))) }()
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	<-stop
}
