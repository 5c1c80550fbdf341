//go:build !wasip1

package hibernal

import (
	"encoding/binary"
	"os"
	"runtime"
	"testing"
	"time"
)

// ownMemory reads this process through /proc, where a bad address is an error and not a fault.
// It leaves one processor, as on WebAssembly.
func ownMemory(t *testing.T) wordReader {
	processors := runtime.GOMAXPROCS(1)
	t.Cleanup(func() { runtime.GOMAXPROCS(processors) })
	memory, err := os.Open("/proc/self/mem")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { memory.Close() })
	return func(address uint64) (uint64, bool) {
		var word [8]byte
		_, err := memory.ReadAt(word[:], int64(address))
		return binary.NativeEndian.Uint64(word[:]), err == nil
	}
}

// eventually allows for the scheduler, which natively may rearrange the heap between two reads.
func eventually(check func() bool) bool {
	for range 100 {
		if check() {
			return true
		}
		time.Sleep(time.Millisecond)
	}
	return false
}

func TestThisToolchainIsKnown(t *testing.T) {
	if !knownRuntime(runtime.Version()) {
		t.Fatalf("compare the mirrors with the runtime of %s, then add it to knownReleases", runtime.Version())
	}
}

func TestOtherReleasesAreUnknown(t *testing.T) {
	for _, version := range []string{"go1.2", "go1.25.4", "go1.260", "go1.26rc1", "go1.99.0", "devel go1.26-abc", ""} {
		if knownRuntime(version) {
			t.Errorf("%q counts as known", version)
		}
	}
}

func TestTheHeapShowsAWaitedTickerWithItsPeriod(t *testing.T) {
	read, layout := ownMemory(t), mirroredLayout()
	var heap uint64
	if !eventually(func() (found bool) { heap, found = findTimerHeap(layout, read); return }) {
		t.Fatal("the mirrored layout does not lead to the heap")
	}

	const period = 77 * time.Hour
	go func() {
		select {
		case <-time.Tick(period):
		case <-t.Context().Done():
		}
	}()
	word := func(address uint64) uint64 { value, _ := read(address); return value }
	shown := eventually(func() bool {
		for index := range word(heap + 8) {
			timer := word(word(heap) + index*layout.entrySize + layout.entryTimer)
			if time.Duration(word(timer+layout.period)) == period && int64(word(timer+layout.when)) > int64(period) {
				return true
			}
		}
		return false
	})
	if !shown {
		t.Fatal("walking the heap as the host does misses the ticker")
	}
}

func TestAnyMovedFieldIsNoticed(t *testing.T) {
	read := ownMemory(t)
	var layout timerLayout
	fields := map[string]*uint64{
		"timer": &layout.timer, "when": &layout.when, "period": &layout.period, "set": &layout.set,
		"heap": &layout.heap, "entrySize": &layout.entrySize, "entryTimer": &layout.entryTimer,
	}
	for name, field := range fields {
		for _, shift := range []int64{-16, -8, -4, 4, 8, 16, 24} {
			layout = mirroredLayout()
			*field += uint64(shift)
			if _, found := findTimerHeap(layout, read); found {
				t.Errorf("a layout with %s moved by %d passes", name, shift)
			}
		}
	}
}

func TestUnreadableMemoryFailsTheCheck(t *testing.T) {
	if _, found := findTimerHeap(mirroredLayout(), func(uint64) (uint64, bool) { return 0, false }); found {
		t.Fatal("the check passes without reading anything")
	}
}
