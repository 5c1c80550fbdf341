// This file shows the runtime how a goroutine uses the clock, which tells a deadline from a loop.

package time

import _ "unsafe" // for go:linkname

//go:linkname hibernalAsk runtime.hibernalAsk
func hibernalAsk(duration int64)

//go:linkname hibernalSpan runtime.hibernalSpan
func hibernalSpan(span int64)

//go:linkname hibernalAwait runtime.hibernalAwait
func hibernalAwait(now, moment int64)

// hibernalNow is the latest reading of the clock. There is one thread.
var hibernalNow Time

func hibernalRead(now Time) Time {
	hibernalNow = now
	return now
}

func hibernalSubtracted(span Duration) Duration {
	hibernalSpan(int64(span))
	return span
}

// hibernalCompared notes a comparison of the present with a later moment: a loop that polls the clock must run then.
func hibernalCompared(t, u Time) {
	const longest = 10 * 365 * secondsPerDay
	if t.sec() > u.sec() || t.sec() == u.sec() && t.nsec() > u.nsec() {
		t, u = u, t
	}
	now := hibernalNow
	if age := now.sec() - t.sec(); age < 0 || age > 1 || u.sec()-now.sec() > longest || now.wall&hasMonotonic == 0 {
		return
	}
	if left := (u.sec()-now.sec())*int64(Second) + int64(u.nsec()-now.nsec()); left > 0 {
		hibernalAwait(now.ext+startNano, now.ext+startNano+left)
	}
}
