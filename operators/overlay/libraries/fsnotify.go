//go:build go1.21

// Package fsnotify takes the place of the library of that name, which has no back end for WASI.
//
// It looks at the watched paths once a second. That loop is housekeeping, so it does not keep an operator awake.
package fsnotify

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

// Op is a set of changes.
type Op uint32

// The kinds of change. A rename is reported as a Remove and a Create, and files have no modes.
const (
	Create Op = 1 << iota
	Write
	Remove
	Rename
	Chmod
)

// The errors that callers look for.
var (
	ErrNonExistentWatch = errors.New("fsnotify: that path is not being watched")
	ErrEventOverflow    = errors.New("fsnotify: too many events")
	ErrClosed           = errors.New("fsnotify: the watcher is closed")
)

// Has reports whether the set has any of other.
func (op Op) Has(other Op) bool { return op&other != 0 }

func (op Op) String() string {
	var names []string
	for bit, name := range []string{"CREATE", "WRITE", "REMOVE", "RENAME", "CHMOD"} {
		if op.Has(1 << bit) {
			names = append(names, name)
		}
	}
	return strings.Join(names, "|")
}

// Event is a change to the file or folder Name.
type Event struct {
	Name string
	Op   Op
}

// Has reports whether the event has any of op.
func (e Event) Has(op Op) bool { return e.Op.Has(op) }

func (e Event) String() string { return fmt.Sprintf("%s %q", e.Op, e.Name) }

// version changes whenever a file does.
type version struct{ size, modified int64 }

// listing has a watched path and, if that is a folder, all that is directly in it.
type listing map[string]version

func list(path string) listing {
	found := listing{}
	add := func(path string) {
		if info, err := os.Stat(path); err == nil && info.IsDir() {
			found[path] = version{}
		} else if err == nil {
			found[path] = version{info.Size(), info.ModTime().UnixNano()}
		}
	}
	add(path)
	entries, _ := os.ReadDir(path)
	for _, entry := range entries {
		add(filepath.Join(path, entry.Name()))
	}
	return found
}

// Watcher reports changes to the paths that were added to it.
type Watcher struct {
	Events chan Event
	Errors chan error

	mutex sync.Mutex
	// watched is nil once the watcher is closed.
	watched map[string]listing
	closed  chan struct{}
}

// NewWatcher makes a watcher with no paths.
func NewWatcher() (*Watcher, error) { return NewBufferedWatcher(0) }

// NewBufferedWatcher is NewWatcher, with room for so many events.
func NewBufferedWatcher(events uint) (*Watcher, error) {
	w := &Watcher{
		Events: make(chan Event, events), Errors: make(chan error), watched: map[string]listing{}, closed: make(chan struct{}),
	}
	go w.poll()
	return w, nil
}

type option struct{}

// WithBufferSize has no effect, as on every system but Windows.
func WithBufferSize(int) option { return option{} }

// AddWith is Add.
func (w *Watcher) AddWith(path string, _ ...option) error { return w.Add(path) }

// Add watches a file, or a folder and what is directly in it.
func (w *Watcher) Add(path string) error {
	path = filepath.Clean(path)
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.watched == nil {
		return ErrClosed
	}
	_, err := os.Stat(path)
	if err == nil && w.watched[path] == nil {
		w.watched[path] = list(path)
	}
	return err
}

// Remove stops watching a path.
func (w *Watcher) Remove(path string) error {
	path = filepath.Clean(path)
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.watched != nil && w.watched[path] == nil {
		return fmt.Errorf("%w: %s", ErrNonExistentWatch, path)
	}
	delete(w.watched, path)
	return nil
}

// WatchList gives the watched paths.
func (w *Watcher) WatchList() (paths []string) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	for path := range w.watched {
		paths = append(paths, path)
	}
	return paths
}

// Close ends all watches, and soon after closes both channels.
func (w *Watcher) Close() error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.watched != nil {
		w.watched = nil
		close(w.closed)
	}
	return nil
}

func (w *Watcher) poll() {
	defer close(w.Events)
	defer close(w.Errors)
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-w.closed:
			return
		}
		for _, event := range w.changes() {
			select {
			case w.Events <- event:
			case <-w.closed:
				return
			}
		}
	}
}

// changes gives what has happened since the last call. A path that is gone is no longer watched.
func (w *Watcher) changes() (events []Event) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	for root, before := range w.watched {
		now := list(root)
		for path, current := range now {
			if old, existed := before[path]; !existed {
				events = append(events, Event{path, Create})
			} else if old != current {
				events = append(events, Event{path, Write})
			}
		}
		for path := range before {
			if _, exists := now[path]; !exists {
				events = append(events, Event{path, Remove})
			}
		}
		if w.watched[root] = now; len(now) == 0 {
			delete(w.watched, root)
		}
	}
	slices.SortFunc(events, func(a, b Event) int { return strings.Compare(a.Name, b.Name) })
	return slices.Compact(events)
}
