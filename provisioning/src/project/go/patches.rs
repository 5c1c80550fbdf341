//! What the overlay changes in Go's standard library and in widely used libraries.
//!
//! The code is in `operators/overlay`. These edits only call it. None adds a line, so stack traces stay true.

/// The minor versions of Go 1 that the edits are known to fit.
pub const RELEASES: [u64; 2] = [26, 27];

/// A change to a piece of text that a file must hold.
pub enum Edit {
    /// Adds the second text after the first, which occurs once.
    After(&'static str, &'static str),
    /// Puts the second text in place of the first, which occurs once.
    Replace(&'static str, &'static str),
    /// Puts it in place of every occurrence.
    ReplaceAll(&'static str, &'static str),
}
use Edit::{After, Replace, ReplaceAll};

impl Edit {
    /// Fails with the text that was looked for.
    pub fn apply(&self, source: &str) -> Result<String, &'static str> {
        match (self, source.matches(self.anchor()).count()) {
            (After(anchor, more), 1) => Ok(source.replace(anchor, &format!("{anchor}{more}"))),
            (Replace(anchor, new), 1) | (ReplaceAll(anchor, new), 1..) => Ok(source.replace(anchor, new)),
            _ => Err(self.anchor()),
        }
    }

    fn anchor(&self) -> &'static str {
        let (After(anchor, _) | Replace(anchor, _) | ReplaceAll(anchor, _)) = self;
        anchor
    }
}

const SOCKET_OPTIONS: &[Edit] =
    &[ReplaceAll("return syscall.ENOPROTOOPT", "return hibernalOption(syscall.ENOPROTOOPT)")];

/// By the file's path below `GOROOT/src`.
pub const STANDARD: &[(&str, &[Edit])] = &[
    ("runtime/runtime2.go", &[After("\tvalgrindStackID uintptr", "; hibernal hibernalGoroutine")]),
    ("runtime/proc.go", &[After("\tgp.timer = nil", "; gp.hibernal = hibernalGoroutine{}")]),
    ("runtime/lock_wasip1.go", &[Replace("func beforeIdle(", "func _(")]),
    ("runtime/select.go", &[After("nsends, nrecvs int, block bool) (int, bool) {", " hibernalYield()")]),
    (
        "runtime/time.go",
        &[
            After("\tisSending atomic.Int32", "; hibernal hibernalTimer"),
            After("\tgp.sleepWhen = when", "; hibernalAsk(ns); t.hibernal.set(when)"),
            After("\tt.init = true", "; t.hibernal.set(when)"),
            Replace("\treturn t.reset(when, period)", "\tt.hibernal.set(when); return t.reset(when, period)"),
            After("\tf := t.f", "; t.hibernal.fire(now, t.period > 0)"),
            After("\tt.blocked++", "; t.hibernal.owner.set(getg())"),
        ],
    ),
    ("time/sleep.go", &[After("func when(d Duration) int64 {", " hibernalAsk(int64(d))")]),
    (
        "time/time.go",
        &[
            After("func Now() Time {", " return hibernalRead(readClock()) }; func readClock() Time {"),
            After("func (t Time) After(u Time) bool {", " hibernalCompared(t, u)"),
            After("func (t Time) Before(u Time) bool {", " hibernalCompared(t, u)"),
            After(
                "func (t Time) Sub(u Time) Duration {",
                " return hibernalSubtracted(t.subtract(u)) }; func (t Time) subtract(u Time) Duration {",
            ),
            After(
                "func Until(t Time) Duration {",
                " return hibernalSubtracted(timeUntil(t)) }; func timeUntil(t Time) Duration {",
            ),
        ],
    ),
    ("math/rand/rand.go", &[After("func (r *Rand) Int63() int64 {", " hibernalDraw();")]),
    ("math/rand/v2/rand.go", &[After("func (runtimeSource) Uint64() uint64 {", " hibernalDraw()")]),
    // No signal ever comes, and both of these would wait for one in a busy loop.
    ("os/signal/signal_unix.go", &[Replace("\twatchSignalLoop = loop", "")]),
    ("os/signal/signal.go", &[Replace("\tsignalWaitUntilIdle()", "")]),
    ("syscall/syscall_wasip1.go", &[Replace("return \"wasip1\", nil", "return hibernalHostname(), nil")]),
    ("net/net_fake.go", &[Replace("func socket(", "func simulatedSocket(")]),
    ("net/fd_fake.go", &[After("\tnetfd = newFD(\"tcp\", d)", "; netfd.setAddr(fd.laddr, hibernalEphemeral())")]),
    ("net/sockopt_fake.go", SOCKET_OPTIONS),
    ("net/tcpsockopt_stub.go", SOCKET_OPTIONS),
    (
        "net/lookup_unix.go",
        &[
            After(
                "lookupHost(ctx context.Context, host string) (addrs []string, err error) {",
                " if r.hibernalAsksHost() { return hibernalLookupHost(ctx, host) }",
            ),
            After(
                "lookupIP(ctx context.Context, network, host string) (addrs []IPAddr, err error) {",
                " if r.hibernalAsksHost() { return hibernalLookupIP(ctx, network, host) }",
            ),
        ],
    ),
    ("net/http/roundtrip.go", &[Replace("return t.roundTrip(req)", "return t.roundTrip(hibernalRoute(req))")]),
];

/// How a file of `operators/overlay/libraries` joins a library's package.
pub enum Shim {
    /// Beside its files, unless one of those that are built for `wasip1` declares this.
    Supplies(&'static str),
    /// In place of all its files.
    Replaces,
}

/// An import path, a file of `operators/overlay/libraries`, and how it is used.
pub const LIBRARIES: &[(&str, &str, Shim)] = &[
    ("github.com/fsnotify/fsnotify", "fsnotify.go", Shim::Replaces),
    ("gopkg.in/fsnotify.v1", "fsnotify.go", Shim::Replaces),
    ("golang.org/x/sys/unix", "unix.go", Shim::Supplies("func Mmap(")),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_fits_only_where_its_place_is_certain() {
        assert_eq!(After("a", "+").apply("a b"), Ok("a+ b".into()));
        assert_eq!(ReplaceAll("a", "c").apply("a a"), Ok("c c".into()));
        assert_eq!(After("a", "+").apply("a a"), Err("a"));
        assert_eq!(ReplaceAll("a", "c").apply("b"), Err("a"));
    }
}
