// This file tells the host what each timer is for, so that a guest can sleep through its loops and still keep its
// deadlines. It only gathers facts. Which timers may be late is the host's to decide.

package runtime

import (
	"internal/stringslite"
	"unsafe"
)

const (
	// A loop waits again within this many nanoseconds of the end of its last wait.
	hibernalPrompt = 1e9
	// So many timers are listed one by one. Of the others, the earliest stands for all.
	hibernalListed = 1024
	// A goroutine gives way after this many selects.
	hibernalSelectsPerYield = 4096
)

// hibernalPlumbing are the packages that set timers on behalf of their callers.
var hibernalPlumbing = [...]string{
	"runtime.", "time.", "context.", "k8s.io/utils/clock.", "k8s.io/apimachinery/pkg/util/clock.",
	"k8s.io/apimachinery/pkg/util/wait.",
}

// hibernalWait is one use of a timer.
type hibernalWait struct {
	site     uintptr // the call that asked for it
	duration int64
	when     int64
	firedAt  int64 // 0 until it fires
}

// hibernalTimer is a part of every timer.
type hibernalTimer struct {
	wait     hibernalWait
	function string
	// lastTick is when the loop that it belongs to last ran, or 0 if it is not known to belong to one.
	lastTick int64
	// owner is the goroutine that waits for it. The runtime never frees those.
	owner guintptr
}

// hibernalGoroutine is a part of every goroutine.
type hibernalGoroutine struct {
	// waits has its latest wait at each of a few sites, since many loops make a new timer for every turn.
	waits  [4]hibernalWait
	oldest uint8
	// drew and span are whether it has drawn a random number, and the difference of the last two times that it has
	// subtracted, since it last set a timer.
	drew bool
	span int64
	// asked is the duration of the timer that it is setting.
	asked int64
	// awaited is the earliest future moment that it has compared the clock with.
	awaited int64
}

// hibernalEntry is a timer as the host reads it.
type hibernalEntry struct {
	when, period, lastTick, awaited int64
	function, functionBytes         uint32
}

var (
	hibernalEntries [hibernalListed + 1]hibernalEntry
	hibernalSelects uint32
)

//go:wasmimport hibernal_v1 report_timers
//go:noescape
func hibernalReportTimers(entries unsafe.Pointer, count uint32) errno

//go:linkname hibernalAsk
func hibernalAsk(duration int64) { getg().hibernal.asked = duration }

//go:linkname hibernalDraw
func hibernalDraw() { getg().hibernal.drew = true }

//go:linkname hibernalSpan
func hibernalSpan(span int64) { getg().hibernal.span = span }

//go:linkname hibernalAwait
func hibernalAwait(now, moment int64) {
	if g := &getg().hibernal; g.awaited <= now || moment < g.awaited {
		g.awaited = moment
	}
}

// set notes that the running goroutine has set the timer for when.
//
// The wait continues a loop if the last one at the same site has just ended, and either lasted as long to the
// nanosecond or this one is jittered. A wait whose length was computed from the clock is a deadline.
func (t *hibernalTimer) set(when int64) {
	gp := getg()
	g := &gp.hibernal
	site, function := hibernalSite(gp)
	slot := g.slot(site)
	last := *slot
	if last.site != site {
		// A timer that sets itself again does so from a new goroutine each time.
		last = t.wait
	}
	constant := g.asked == last.duration && g.span != g.asked
	jittered := g.drew && (g.span < g.asked/2 || g.span/2 > g.asked)
	t.lastTick = 0
	if last.site == site && last.firedAt != 0 && nanotime()-last.firedAt <= hibernalPrompt && (constant || jittered) {
		t.lastTick = last.firedAt
	}
	t.wait, t.function = hibernalWait{site: site, duration: g.asked, when: when}, function
	t.owner.set(gp)
	*slot, g.drew, g.span = t.wait, false, 0
}

// slot is where the goroutine keeps its wait at site. A new site takes the place of the oldest that has not fired.
func (g *hibernalGoroutine) slot(site uintptr) *hibernalWait {
	for i := range g.waits {
		if g.waits[i].site == site {
			return &g.waits[i]
		}
	}
	for range g.waits {
		if g.oldest = (g.oldest + 1) % uint8(len(g.waits)); g.waits[g.oldest].firedAt == 0 {
			break
		}
	}
	return &g.waits[g.oldest]
}

// fire notes that the timer has fired.
func (t *hibernalTimer) fire(now int64, isTicker bool) {
	if isTicker {
		t.lastTick = now
	}
	if owner := t.owner.ptr(); owner != nil {
		for i := range owner.hibernal.waits {
			if slot := &owner.hibernal.waits[i]; *slot == t.wait {
				slot.firedAt = now
			}
		}
	}
	t.wait.firedAt = now
}

// hibernalSite finds the call on whose behalf a timer is being set.
func hibernalSite(gp *g) (site uintptr, function string) {
	var stack [16]uintptr
frames:
	for _, pc := range stack[:callers(2, stack[:])] {
		function = hibernalFunction(pc)
		for _, prefix := range hibernalPlumbing {
			if stringslite.HasPrefix(function, prefix) {
				continue frames
			}
		}
		return pc, function
	}
	// As after `go wait.Until(…)`.
	return gp.gopc, hibernalFunction(gp.gopc)
}

// hibernalFunction names the function that a return address lies in.
func hibernalFunction(pc uintptr) string {
	f := findfunc(pc)
	if !f.valid() {
		return ""
	}
	unwinder, frame := newInlineUnwinder(f, max(pc-1, f.entry()))
	return unwinder.srcFunc(frame).name()
}

// beforeIdle lists the timers for the host. It asks the scheduler to look again if it was about to wake for a timer
// that has been stopped or put off.
//
//go:yeswritebarrierrec
func beforeIdle(_, pollUntil int64) (*g, bool) {
	ts, now := &getg().m.p.ptr().timers, nanotime()
	ts.lock()
	if ts.zombies.Load() > 0 || ts.minWhenModified.Load() != 0 {
		ts.adjust(now, true)
	}
	for i, pending := range ts.heap {
		if i < hibernalListed {
			hibernalEntries[i] = pending.timer.hibernalEntry()
		} else if rest := &hibernalEntries[hibernalListed]; i == hibernalListed || pending.when < rest.when {
			*rest = hibernalEntry{when: pending.when}
		}
	}
	hibernalReportTimers(unsafe.Pointer(&hibernalEntries), uint32(min(len(ts.heap), len(hibernalEntries))))
	ts.unlock()
	return nil, ts.wakeTime() != pollUntil
}

func (t *timer) hibernalEntry() hibernalEntry {
	function := t.hibernal.function
	if function == "" {
		// The runtime's own, such as a connection's deadline.
		function = hibernalFunction(**(**uintptr)(unsafe.Pointer(&t.f)))
	}
	entry := hibernalEntry{
		when:          t.when,
		period:        t.hibernal.wait.duration,
		lastTick:      t.hibernal.lastTick,
		function:      uint32(uintptr(unsafe.Pointer(unsafe.StringData(function)))),
		functionBytes: uint32(len(function)),
	}
	// With the channels of Go 1.22 and older, the runtime does not learn who waits for a ticker.
	// A moment that has passed is still awaited until the loop has run after it.
	owner := t.hibernal.owner.ptr()
	if owner != nil && owner.hibernal.awaited > entry.lastTick && (t.period == 0 || t.isChan) {
		entry.awaited = owner.hibernal.awaited
	}
	return entry
}

// hibernalYield stands in for preemption, which WebAssembly lacks. Without it a loop around a select that is always
// ready, as controller-runtime has while it stops, would keep every other goroutine from running.
func hibernalYield() {
	if hibernalSelects++; hibernalSelects%hibernalSelectsPerYield == 0 {
		Gosched()
	}
}
