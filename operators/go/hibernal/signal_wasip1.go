//go:build ossignal

// This file makes os/signal usable. It names the standard library's private variables, so it needs
// -tags=ossignal -ldflags=-checklinkname=0.

package hibernal

import (
	"os"
	"os/signal"
	"runtime"
	_ "unsafe" // for go:linkname
)

// runtimeSignalQueue mirrors runtime.sig, whose signal masks are empty on WebAssembly.
type runtimeSignalQueue struct {
	_     uintptr // note
	state uint32
	_     uint32 // delivering
	inUse bool
}

// signalReceiving is the state of a queue whose receiver waits for a signal.
const signalReceiving = 1

//go:linkname signalLoop os/signal.watchSignalLoop
var signalLoop func()

//go:linkname signalQueue runtime.sig
var signalQueue runtimeSignalQueue

func init() {
	signalLoop = nil
	if knownRuntime(runtime.Version()) {
		releaseSignalStop()
	}
}

// releaseSignalStop lets signal.Stop return. It waits until the receiver is waiting, and there is none.
func releaseSignalStop() {
	probe := make(chan os.Signal, 1)
	signal.Notify(probe, os.Interrupt)
	if signalQueue == (runtimeSignalQueue{inUse: true}) {
		signalQueue.state = signalReceiving
		signal.Stop(probe)
	}
}
