package hibernal

import (
	"context"
	"errors"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

// managerWithoutWatches never connects to its API server.
func managerWithoutWatches(t *testing.T, metricsAddress string) manager.Manager {
	options := manager.Options{Metrics: metrics.Options{BindAddress: metricsAddress}}
	created, err := NewManager(&rest.Config{Host: "http://127.0.0.1:0"}, options)
	if err != nil {
		t.Fatal(err)
	}
	return created
}

func add(t *testing.T, to manager.Manager, run manager.RunnableFunc) {
	if err := to.Add(run); err != nil {
		t.Error(err)
	}
}

func TestHeldAndLateRunnablesRunAfterTheElection(t *testing.T) {
	subject := managerWithoutWatches(t, "0")
	finished := errors.New("the late runnable ran")
	add(t, subject, func(context.Context) error {
		select {
		case <-subject.Elected():
		default:
			t.Error("a held runnable started before the election")
		}
		add(t, subject, func(context.Context) error { return finished })
		return nil
	})
	if err := subject.Start(t.Context()); !errors.Is(err, finished) {
		t.Fatalf("Start returned %v", err)
	}
}

func TestAnEarlyFailureIsReturned(t *testing.T) {
	subject := managerWithoutWatches(t, "no-port")
	add(t, subject, func(ctx context.Context) error { <-ctx.Done(); return nil })
	if err := subject.Start(t.Context()); err == nil || !strings.Contains(err.Error(), "no-port") {
		t.Fatalf("Start returned %v", err)
	}
}

func TestServersAreNotHeld(t *testing.T) {
	subject := managerWithoutWatches(t, "0")
	if needsLeader(subject.GetWebhookServer()) || needsLeader(&manager.Server{}) || needsLeader(subject) {
		t.Fatal("a server or a cache would start late")
	}
}
