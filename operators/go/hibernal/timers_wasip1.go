package hibernal

import "unsafe"

const wasmPageSize = 64 << 10

//go:wasmimport hibernal_v1 watch_timers
func hostWatchTimers(layout *[5]uint32) uint32

// memoryPages returns the size of the linear memory.
func memoryPages() uint32

// showTimers tells the host where the timer heap is. If anything fails, the host keeps every timer exact.
// WebAssembly has one processor, so there is one heap and it never moves.
func showTimers() {
	layout := mirroredLayout()
	heap, found := findTimerHeap(layout, readLinearMemory)
	if !found {
		return
	}
	hostWatchTimers(&[5]uint32{
		uint32(heap), uint32(layout.entrySize), uint32(layout.entryTimer), uint32(layout.when), uint32(layout.period),
	})
}

func readLinearMemory(address uint64) (uint64, bool) {
	if address == 0 || address > uint64(memoryPages())*wasmPageSize-8 {
		return 0, false
	}
	return *(*uint64)(unsafe.Add(nil, address)), true
}
