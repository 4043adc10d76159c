package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/containerd"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/microvm"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

const (
	runtimeAuto    = "auto"
	runtimeKata    = "kata"
	runtimeMicroVM = "microvm"
	runtimeRunc    = "runc"
)

// RuntimeConfig says what runs a node's sessions.
type RuntimeConfig struct {
	// Runtime is "kata", "microvm" or "runc". The default, "auto", is Kata where it is installed
	// and otherwise microvm.
	Runtime string
	// Insecure allows runc, whose sessions are only containers on the host's kernel.
	Insecure bool
	// Accel is for microvm: "kvm", "tcg" for software emulation, or "auto", the default, which tries KVM first.
	Accel string
	// Containerd is the path of containerd's socket, for kata and runc: the usual one if empty.
	Containerd string
	// KataShim and KataConfig default to those of the installation in $KATA_DIR or /opt/kata.
	KataShim, KataConfig string
}

// resolve chooses by what is installed, never by what works: a broken Kata is an error, not a fallback.
func (c RuntimeConfig) resolve() (RuntimeConfig, error) {
	switch c.Runtime = cmp.Or(c.Runtime, runtimeAuto); c.Runtime {
	case runtimeMicroVM, runtimeRunc:
		return c, nil
	case runtimeAuto, runtimeKata:
	default:
		return c, fmt.Errorf("there is no runtime %q; choose auto, kata, microvm or runc", c.Runtime)
	}
	kata, err := containerd.ResolveKata(c.KataShim, c.KataConfig)
	if errors.Is(err, fs.ErrNotExist) && c.Runtime == runtimeAuto && c.KataShim+c.KataConfig+os.Getenv("KATA_DIR") == "" {
		c.Runtime = runtimeMicroVM
		return c, nil
	}
	c.Runtime, c.KataShim, c.KataConfig = runtimeKata, kata.Shim, kata.Config
	return c, err
}

// openRuntime takes a resolved configuration.
func (a *agent) openRuntime(ctx context.Context) (vm.Runtime, error) {
	if a.Runtime == runtimeMicroVM {
		return microvm.New(ctx, microvm.Config{StateDir: a.layout.data, Accel: a.Accel, Log: a.Log})
	}
	if a.Runtime == runtimeRunc && !a.Insecure {
		return nil, errors.New("runc's sessions are not VMs, and nothing but the host's kernel contains them; pass --insecure-runtime to offer them anyway")
	}
	runtime, err := containerd.New(ctx, containerd.Config{
		Address: a.Containerd, Handler: a.Runtime, Shim: a.KataShim, KataConfig: a.KataConfig,
		Name: a.layout.name, StateDir: a.layout.data, Log: a.Log,
	})
	if err != nil {
		return nil, err
	}
	a.checkRuntime = runtime.Check
	return runtime, nil
}
