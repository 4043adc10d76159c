package egress

import (
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
)

func (n *node) wantBusy(why string) {
	n.t.Helper()
	if inFlight, _ := n.follower.(reconcile.Waiter).Busy(); !inFlight {
		n.t.Fatal("nothing is in flight, though " + why)
	}
}

func (n *node) awaitIdle() (last time.Time) {
	n.t.Helper()
	n.until("nothing is in flight", func() bool {
		var inFlight bool
		inFlight, last = n.follower.(reconcile.Waiter).Busy()
		return !inFlight
	})
	return last
}

func TestAnUninspectedConnectionIsInFlightWhileItIsOpen(t *testing.T) {
	n := newNode(t, database)
	n.addGateway()
	if last := n.awaitIdle(); !last.IsZero() {
		t.Errorf("a new session last waited at %v", last)
	}
	conn := n.connect(databaseAddr)
	n.wantBusy("a connection is open")
	closed := time.Now()
	must(t, conn.Close())
	if last := n.awaitIdle(); last.Before(closed) {
		t.Errorf("it last waited at %v, before its connection closed", last)
	}
}

func TestAnHTTPConnectionIsInFlightUntilTheGatewaySaysOtherwise(t *testing.T) {
	n := newNode(t, buckets)
	tunnels := make(chan *tunnel.Conn)
	n.addGateway().handOver.Store(&tunnels)
	guest, err := n.dial("tcp", n.resolve("a.store.test", 80))
	must(t, err)
	gateway := <-tunnels
	n.wantBusy("a tunnel is being opened")
	must(t, gateway.AdmitHTTP())

	// pass returns once the text, and so any notice before it, has come through.
	pass := func(from, to net.Conn, text string) {
		t.Helper()
		fmt.Fprint(from, text)
		got := make([]byte, len(text))
		if _, err := io.ReadFull(to, got); string(got) != text {
			t.Fatalf("got %q (%v), want %q", got, err, text)
		}
	}
	pass(guest, gateway, "one")
	pass(gateway, guest, "half a reply")
	n.wantBusy("the reply has not ended")
	ended := time.Now()
	must(t, gateway.Notify(tunnel.Answered, 3))
	last := n.awaitIdle()
	if last.Before(ended) {
		t.Errorf("it last waited at %v, before the reply ended", last)
	}

	pass(guest, gateway, "two")
	must(t, gateway.Notify(tunnel.StillIdle, 3))
	pass(gateway, guest, ".")
	n.wantBusy("the notice crossed a request")
	must(t, gateway.Notify(tunnel.StillIdle, 6))
	n.awaitIdle()
	must(t, gateway.Notify(tunnel.Busy, 6))
	pass(gateway, guest, ".")
	n.wantBusy("the notice was taken back")

	// The guest never closes its half.
	must(t, gateway.Notify(tunnel.StillIdle, 6))
	must(t, gateway.CloseWrite())
	_, err = io.ReadAll(guest)
	must(t, err)
	if after := n.awaitIdle(); after != last {
		t.Errorf("it last waited at %v, though its last reply ended at %v", after, last)
	}
}
