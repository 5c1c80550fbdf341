// A stand-in for k3s, for the test image. It reads k3s's settings, and runs upstream Kubernetes with k3s's flags and paths.
// As with k3s, any part that fails ends the whole. It has no etcd, no flannel and no tunnel, and shows nothing of how k3s
// itself behaves.
package main

import (
	"log"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

const (
	dataDir  = "/var/lib/rancher/k3s"
	shareDir = "/usr/share/stand-in"
	pods     = "10.42.0.0/16"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// start runs a part, which ends with this program.
func start(program string, arguments ...string) {
	part := exec.Command(program, arguments...)
	part.Stdout, part.Stderr = os.Stdout, os.Stderr
	part.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	check(part.Start())
	go func() { log.Fatalf("%s has ended: %v", program, part.Wait()) }()
}

// await repeats an attempt until it succeeds, and logs the first failure.
func await(what string, attempt func() error) {
	for tries := 0; ; tries++ {
		err := attempt()
		if err == nil {
			return
		} else if tries == 0 {
			log.Printf("waiting for %s: %v", what, err)
		}
		time.Sleep(2 * time.Second)
	}
}

func notifyReady() {
	socket := must(net.Dial("unixgram", os.Getenv("NOTIFY_SOCKET")))
	must(socket.Write([]byte("READY=1")))
	check(socket.Close())
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("stand-in: ")
	if len(os.Args) < 2 {
		log.Fatal("give server, agent or ctr")
	}
	switch command := os.Args[1]; command {
	case "ctr":
		check(syscall.Exec("/usr/bin/ctr", append([]string{"ctr", "--address", containerdSocket}, os.Args[2:]...), os.Environ()))
	case "server":
		go runServer(readSettings("/etc/rancher/k3s"))
	case "agent":
		go runAgent(readSettings("/etc/rancher/k3s"))
	default:
		log.Fatalf("unknown command %q; give server, agent or ctr", command)
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	<-stop
}
