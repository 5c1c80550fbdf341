package rand

import _ "unsafe" // for go:linkname

// hibernalDraw tells the runtime that the goroutine's next wait may be jittered.
//
//go:linkname hibernalDraw runtime.hibernalDraw
func hibernalDraw()
