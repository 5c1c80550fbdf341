package hibernal

import (
	"slices"
	"strings"
	"time"
	"unsafe"
)

// knownReleases are the Go releases whose runtime the mirrors in this package match.
var knownReleases = []string{"go1.26"}

// maxProbedTimers bounds the search for the probes. Few timers exist while packages are initialised.
const maxProbedTimers = 4096

// knownRuntime reports whether a runtime.Version belongs to one of knownReleases.
func knownRuntime(version string) bool {
	return slices.ContainsFunc(knownReleases, func(release string) bool {
		return version == release || strings.HasPrefix(version, release+".")
	})
}

// runtimeTimer mirrors the start of runtime.timer.
type runtimeTimer struct {
	_      uintptr   // mu
	_      [4]uint8  // astate, state, isChan, isFake
	_      [2]uint32 // blocked, rand
	when   int64
	period int64
	_      [4]uintptr // f, arg, seq
	set    uintptr
}

// runtimeTimeTimer mirrors runtime.timeTimer, which is what a *time.Timer or *time.Ticker points to.
type runtimeTimeTimer struct {
	_     uintptr // c
	_     bool    // init
	timer runtimeTimer
}

// runtimeTimerSet mirrors the start of runtime.timers.
type runtimeTimerSet struct {
	_    uintptr // mu
	heap []runtimeHeapEntry
}

// runtimeHeapEntry mirrors runtime.timerWhen.
type runtimeHeapEntry struct {
	timer uintptr
	_     int64 // when
}

// timerLayout holds the offsets that lead from a *time.Timer to every pending timer.
type timerLayout struct {
	timer                 uint64 // within a time.Timer
	when, period, set     uint64 // within a timer
	heap                  uint64 // within a timer set
	entrySize, entryTimer uint64
}

func mirroredLayout() timerLayout {
	return timerLayout{
		timer:      uint64(unsafe.Offsetof(runtimeTimeTimer{}.timer)),
		when:       uint64(unsafe.Offsetof(runtimeTimer{}.when)),
		period:     uint64(unsafe.Offsetof(runtimeTimer{}.period)),
		set:        uint64(unsafe.Offsetof(runtimeTimer{}.set)),
		heap:       uint64(unsafe.Offsetof(runtimeTimerSet{}.heap)),
		entrySize:  uint64(unsafe.Sizeof(runtimeHeapEntry{})),
		entryTimer: uint64(unsafe.Offsetof(runtimeHeapEntry{}.timer)),
	}
}

// wordReader returns the 8 bytes at an address, or false if it is not readable.
type wordReader func(address uint64) (uint64, bool)

// findTimerHeap returns the address of the slice header of the calling processor's timer heap.
// It makes timers with known values, and fails unless the layout leads to all of them.
func findTimerHeap(layout timerLayout, read wordReader) (uint64, bool) {
	const step = 1000 * time.Hour
	const period = 3*step + 12345

	began := time.Now()
	first := time.AfterFunc(step, func() {})
	defer first.Stop()
	second := time.AfterFunc(2*step, func() {})
	defer second.Stop()
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	elapsed := time.Since(began)

	readable := true
	word := func(address uint64) uint64 {
		value, ok := read(address)
		readable = readable && ok
		return value
	}
	inner := func(outer unsafe.Pointer) uint64 { return uint64(uintptr(outer)) + layout.timer }
	early, late, repeating := inner(unsafe.Pointer(first)), inner(unsafe.Pointer(second)), inner(unsafe.Pointer(ticker))

	apart := time.Duration(word(late+layout.when) - word(early+layout.when))
	if apart < step || apart > step+elapsed || word(early+layout.period) != 0 ||
		time.Duration(word(repeating+layout.period)) != period {
		return 0, false
	}
	// A ticker joins a set only while something waits for it.
	set := word(early + layout.set)
	if set == 0 || word(late+layout.set) != set || word(repeating+layout.set) != 0 {
		return 0, false
	}

	heap := set + layout.heap
	entries, length := word(heap), word(heap+8)
	if length > maxProbedTimers {
		return 0, false
	}
	var pending []uint64
	for index := range length {
		timer := word(entries + index*layout.entrySize + layout.entryTimer)
		if word(timer+layout.set) != set {
			return 0, false
		}
		pending = append(pending, timer)
	}
	return heap, readable && slices.Contains(pending, early) && slices.Contains(pending, late)
}
