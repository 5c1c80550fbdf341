// This file gives golang.org/x/sys/unix the names that libraries use for terminals, files and sockets. The package has
// none for WASI. A guest has no terminal and cannot map files, so those calls fail as they would on a pipe.

package unix

import "syscall"

type (
	Errno   = syscall.Errno
	Signal  = syscall.Signal
	Rlimit  = syscall.Rlimit
	Winsize struct{ Row, Col, Xpixel, Ypixel uint16 }
	Termios struct {
		Iflag, Oflag, Cflag, Lflag uint32
		Line                       uint8
		Cc                         [19]uint8
		Ispeed, Ospeed             uint32
	}
)

const (
	EAGAIN      = syscall.EAGAIN
	EINTR       = syscall.EINTR
	EINVAL      = syscall.EINVAL
	ENOENT      = syscall.ENOENT
	ENOSYS      = syscall.ENOSYS
	ENOTSUP     = syscall.ENOTSUP
	ENOTTY      = syscall.ENOTTY
	EPERM       = syscall.EPERM
	EWOULDBLOCK = syscall.EWOULDBLOCK

	SIGHUP   = syscall.SIGHUP
	SIGINT   = syscall.SIGINT
	SIGKILL  = syscall.SIGKILL
	SIGPIPE  = syscall.SIGPIPE
	SIGQUIT  = syscall.SIGQUIT
	SIGTERM  = syscall.SIGTERM
	SIGUSR1  = syscall.SIGUSR1
	SIGUSR2  = syscall.SIGUSR2
	SIGWINCH = syscall.SIGWINCH

	LOCK_EX = syscall.LOCK_EX
	LOCK_NB = syscall.LOCK_NB
	LOCK_SH = syscall.LOCK_SH
	LOCK_UN = syscall.LOCK_UN

	RLIMIT_NOFILE = syscall.RLIMIT_NOFILE
	SOL_SOCKET    = syscall.SOL_SOCKET
	SO_KEEPALIVE  = syscall.SO_KEEPALIVE
	SO_REUSEADDR  = syscall.SO_REUSEADDR
)

// Only the calls that fail take these, so their values need only differ.
const (
	VMIN = iota
	VTIME
	TCGETS
	TCSETS
	TIOCGWINSZ
	TIOCSWINSZ
	SO_REUSEPORT
)

const (
	BRKINT = 1 << iota
	CS8
	CSIZE
	ECHO
	ECHONL
	ICANON
	ICRNL
	IEXTEN
	IGNBRK
	IGNCR
	INLCR
	ISIG
	ISTRIP
	IXON
	OPOST
	PARENB
	PARMRK
	PROT_READ
	PROT_WRITE
	MAP_ANON
	MAP_PRIVATE
	MAP_SHARED
)

func IoctlGetTermios(fd int, request uint) (*Termios, error)         { return nil, ENOTTY }
func IoctlSetTermios(fd int, request uint, value *Termios) error     { return ENOTTY }
func IoctlGetWinsize(fd int, request uint) (*Winsize, error)         { return nil, ENOTTY }
func IoctlSetWinsize(fd int, request uint, value *Winsize) error     { return ENOTTY }
func Mmap(fd int, offset int64, size, prot, how int) ([]byte, error) { return nil, ENOSYS }
func Munmap([]byte) error                                            { return ENOSYS }
func SetsockoptInt(fd, level, option, value int) error               { return ENOSYS }
func Getrlimit(which int, limit *Rlimit) error                       { return ENOSYS }
func Setrlimit(which int, limit *Rlimit) error                       { return ENOSYS }
func Flock(fd, how int) error                                        { return syscall.Flock(fd, how) }
func Umask(mask int) int                                             { return syscall.Umask(mask) }
