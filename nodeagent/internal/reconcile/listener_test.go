package reconcile

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// diary notes what it is told of session "a", and whether its VM is frozen just then.
type diary struct {
	n       *node
	mu      sync.Mutex
	entries []string
	frozen  func() (bool, error)
}

func (d *diary) note(format string, args ...any) {
	d.mu.Lock()
	defer d.mu.Unlock()
	state := "running"
	if frozen, _ := d.frozen(); frozen {
		state = "frozen"
	}
	d.entries = append(d.entries, fmt.Sprintf(format, args...)+", "+state)
}

func (d *diary) Bind(bound Bound) (Follower, error) {
	d.mu.Lock()
	d.frozen = d.n.tree.Group(bound.Run.GetVm()).Frozen
	d.mu.Unlock()
	d.note("bound, adopted %t, key %q", bound.Adopted, bound.Run.GetCaKey())
	bound.Run.CaKey = []byte("kept")
	return d, nil
}

func (d *diary) Change(assignment *wire.Assignment, open bool) func() {
	if open {
		d.note("open with %d grants", len(assignment.GetGrants()))
		return nil
	}
	d.note("closed")
	return func() { d.note("settled") }
}

func (d *diary) End() { d.note("ended") }

// want waits for entries that begin so, in this order, and forgets all so far.
func (d *diary) want(entries ...string) {
	d.n.t.Helper()
	testkit.Eventually(d.n.t, func() error {
		d.mu.Lock()
		defer d.mu.Unlock()
		rest := d.entries
		for _, entry := range entries {
			at := slices.IndexFunc(rest, func(got string) bool { return strings.HasPrefix(got, entry) })
			if at < 0 {
				return fmt.Errorf("got %q, want %q", d.entries, entries)
			}
			rest = rest[at+1:]
		}
		d.entries = nil
		return nil
	})
}

func TestListenersFollowASessionsLife(t *testing.T) {
	n := newNode(t)
	d := &diary{n: n}
	n.listeners = []Listener{d}
	n.restart()
	assignment := n.place("a", poolA)
	n.runAll()
	d.want(`bound, adopted false, key ""`, "open with 0 grants, running")

	assignment.Grants = []*wire.Grant{{Destination: "tickets"}}
	n.Apply(n.snapshot())
	d.want("open with 1 grants, running")

	n.Apply(n.snapshot(poolA))
	d.want("closed, running", "settled, frozen")
	n.Apply(n.snapshot())
	d.want("open with 1 grants, frozen")

	scope := fleet.Scope{Kind: api.ScopeSession, Name: "a"}
	_, err := n.Local.Place(t.Context(), scope, "root", "", func() {})
	must(t, err)
	d.want("closed, running", "settled, frozen")
	_, err = n.Local.Lift(scope)
	must(t, err)
	d.want("open with 1 grants, frozen")

	n.restart()
	d.want("closed, running", "ended, running", `bound, adopted true, key "kept"`)
	assignment.Pool.OnDisconnect = api.OnDisconnectKeepRunning
	n.runAll()
	d.want("open with 1 grants, frozen")

	// Its pool spares it the freeze, and not this.
	must(t, n.Extend(t.Context(), host.Uptime()+100*time.Millisecond))
	d.want("closed, running", "settled, running")
	n.lease()
	d.want("open with 1 grants, running")

	assignment.Termination = &wire.Termination{Revoke: true}
	n.Apply(n.snapshot())
	d.want("closed, running", "settled, frozen", "ended, frozen")
}
