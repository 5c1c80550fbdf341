//go:build !wasip1

package hibernal

import (
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
)

func loadConfig() (*rest.Config, error) {
	return ctrl.GetConfig()
}
