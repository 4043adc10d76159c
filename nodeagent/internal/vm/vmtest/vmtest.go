// Package vmtest runs scripts in a VM, for the tests of each runtime.
package vmtest

import (
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/random"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

// NewID returns a random name for a node, a VM or a process.
func NewID() string { return random.Text(12) }

// Shell describes a new process that runs script.
func Shell(script string) guestclient.Process {
	return guestclient.Process{ID: NewID(), Argv: []string{"/bin/sh", "-c", script}}
}

// Boot also binds the VM, with a command that does nothing.
func Boot(t *testing.T, v *vm.VM, hostname string) {
	t.Helper()
	if err := v.Boot(t.Context()); err != nil {
		t.Fatal(err)
	}
	binding := guestclient.Binding{Hostname: hostname, Env: []string{"PATH=/bin"}}
	if _, err := v.Guest().Run(t.Context(), binding, Shell(":"), 0, func() {}, func(guestclient.Output) error { return nil }); err != nil {
		t.Fatal(err)
	}
}

// Start starts a script.
func Start(t *testing.T, v *vm.VM, script string) (id string) {
	t.Helper()
	process := Shell(script)
	if _, err := v.Guest().Start(t.Context(), process); err != nil {
		t.Fatal(err)
	}
	return process.ID
}

// Run returns a script's output, trimmed, and its exit code.
func Run(t *testing.T, v *vm.VM, script string) (string, int) {
	t.Helper()
	var output []byte
	code, err := v.Guest().Attach(t.Context(), Start(t, v, script), 0, func(o guestclient.Output) error {
		output = append(output, o.Data...)
		return nil
	})
	if err != nil {
		t.Fatalf("%s\n printed %q: %v (the VM says: %v)", script, output, err, v.Err())
	}
	return strings.TrimSpace(string(output)), code
}
