// This file adds names that libraries use on every system but Windows.

package syscall

const EWOULDBLOCK = EAGAIN

const (
	LOCK_SH = 1 << iota
	LOCK_EX
	LOCK_NB
	LOCK_UN
)

const (
	SOL_SOCKET   = 1
	SO_REUSEADDR = 2
	SO_KEEPALIVE = 9
	TCP_NODELAY  = 1
)

// Flock succeeds, because no other process can see a guest's files.
func Flock(fd, how int) error { return nil }

// UnixRights gives no message, because there is no other process to pass descriptors to.
func UnixRights(fds ...int) []byte { return nil }

func Setrlimit(which int, limit *Rlimit) error { return ENOSYS }

func Exec(path string, args, env []string) error { return ENOSYS }

func Mkfifo(path string, mode uint32) error { return ENOSYS }

func hibernalHostname() string {
	name, _ := Getenv("HOSTNAME")
	return name
}
