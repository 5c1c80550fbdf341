package hibernal

import (
	"context"
	"runtime"
	"sync"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"
)

// NewManager returns a stock manager whose Start reports an early failure on WebAssembly too.
// In Hibernal, ctrl.NewManager is this function; only callers of manager.New need to name it. There it
// also turns leader election off, and fits the webhook and metrics servers to spec.network.listen.
//
// Without leader election, a manager starts its controllers while it may already be stopping, for
// example because a server could not listen. It then waits for them in a loop that never blocks.
// WebAssembly has no preemption, so nothing else would run again and the error would be lost.
// This manager adds the controllers just after that wait.
func NewManager(config *rest.Config, options manager.Options) (manager.Manager, error) {
	options = adapt(options)
	stock, err := manager.New(config, options)
	if err != nil || options.LeaderElection {
		return stock, err
	}
	return &deferringManager{Manager: stock}, nil
}

// deferringManager holds back the runnables that only a leader runs until the manager counts as elected.
type deferringManager struct {
	manager.Manager

	mutex    sync.Mutex
	held     []manager.Runnable
	released bool
}

func (m *deferringManager) Add(runnable manager.Runnable) error {
	m.mutex.Lock()
	hold := !m.released && needsLeader(runnable)
	if hold {
		m.held = append(m.held, runnable)
	}
	m.mutex.Unlock()
	if hold {
		return nil
	}
	return m.Manager.Add(runnable)
}

func (m *deferringManager) Start(ctx context.Context) error {
	stopped := make(chan struct{})
	defer close(stopped)
	go func() {
		select {
		case <-m.Elected():
			m.release()
		case <-stopped:
		}
	}()
	return m.Manager.Start(ctx)
}

func (m *deferringManager) release() {
	m.mutex.Lock()
	held := m.held
	m.held, m.released = nil, true
	m.mutex.Unlock()
	for _, runnable := range held {
		// Add fails only once the manager is stopping, and Start returns the reason for that.
		if m.Manager.Add(runnable) != nil {
			return
		}
		// Lets the manager take this one. A second Add ahead of it could hold up a stop for the grace period.
		runtime.Gosched()
	}
}

// needsLeader follows the stock manager's choice of the group that a runnable starts in.
func needsLeader(runnable manager.Runnable) bool {
	switch runnable := runnable.(type) {
	case interface{ GetCache() cache.Cache }:
		return false
	case manager.LeaderElectionRunnable:
		return runnable.NeedLeaderElection()
	default:
		return true
	}
}
