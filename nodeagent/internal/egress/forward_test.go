package egress

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/gate"
)

var databaseAddr = netip.MustParseAddrPort("192.0.2.5:5432")

func TestEachConnectionGoesAsItsDestination(t *testing.T) {
	n := newNode(t, tickets, buckets, special, database)
	n.addGateway()
	for to, want := range map[netip.AddrPort]string{
		n.resolve("tickets.test", 443):      "tickets.test:443 as tickets.s-1 with [tickets.test]",
		n.resolve("a.store.test", 80):       "a.store.test:80 as buckets.s-1 with []",
		n.resolve("special.store.test", 80): "special.store.test:80 as special.s-1 with []",
		databaseAddr:                        "192.0.2.5:5432 as database.s-1 with []",
	} {
		if _, got, err := n.greet(to); got != want {
			t.Errorf("got %q (%v), want %q", got, err, want)
		}
	}
}

func TestAHalfClosedConnectionStillAnswers(t *testing.T) {
	n := newNode(t, database)
	n.addGateway()
	conn, text := n.connect(databaseAddr), strings.Repeat("0123456789abcdef", 1<<18)
	go func() {
		fmt.Fprint(conn, text)
		_ = conn.(*net.TCPConn).CloseWrite()
	}()
	if got, err := io.ReadAll(conn); string(got) != text+"bye" || err != nil {
		t.Errorf("got %d bytes (%v), want %d", len(got), err, len(text)+len("bye"))
	}
	n.until("the connection is forgotten", func() bool { return n.Stats().Connections == 0 })
}

func TestAllElseIsRefusedAndRecorded(t *testing.T) {
	n := newNode(t, tickets, database)
	standIn, stranger := n.resolve("tickets.test", 443), netip.MustParseAddr("192.0.2.6")
	n.wantRefused(standIn)
	n.wantRecord(Refusal{Rule: RuleNoGateway, Protocol: "tcp", Host: "tickets.test", Port: 443, Destination: "tickets"})

	gateway := n.addGateway()
	for _, want := range []Refusal{
		{Rule: RuleAddress, Protocol: "tcp", Address: stranger, Port: 443},
		{Rule: RulePort, Protocol: "tcp", Host: "tickets.test", Address: standIn.Addr(), Port: 5432},
		{Rule: RulePort, Protocol: "tcp", Host: "192.0.2.5", Address: databaseAddr.Addr(), Port: 443},
		{Rule: RuleProtocol, Protocol: "udp", Host: "tickets.test", Address: standIn.Addr(), Port: 443},
		{Rule: RuleProtocol, Protocol: "udp", Address: stranger, Port: 53},
	} {
		conn, err := n.dial(want.Protocol, netip.AddrPortFrom(want.Address, want.Port))
		if err == nil {
			fmt.Fprint(conn, "datagram")
			_, err = conn.Read(make([]byte, 1))
		}
		if !errors.Is(err, unix.ECONNREFUSED) {
			t.Errorf("%+v: got %v, want ECONNREFUSED", want, err)
		}
		n.wantRecord(want)
	}
	if asked := gateway.asked.Load(); asked != 0 {
		t.Errorf("the gateway was asked %d times", asked)
	}
}

func TestGatewaysShareTheWorkAndStandInForEachOther(t *testing.T) {
	n := newNode(t, database)
	dying, draining, last := n.addGateway(), n.addGateway(), n.addGateway()
	for range 60 {
		must(t, n.connect(databaseAddr).Close())
	}
	if dying.asked.Load() == 0 || draining.asked.Load() == 0 || last.asked.Load() == 0 {
		t.Error("a gateway had none of 60 connections")
	}

	must(t, dying.Close())
	draining.refusal.Store(&tunnel.Refusal{Rule: "draining", TryAnother: true})
	before := draining.asked.Load()
	for range 40 {
		must(t, n.connect(databaseAddr).Close())
	}
	if asked := draining.asked.Load() - before; asked == 0 || asked > 5 {
		t.Errorf("the draining gateway was asked %d times of 40, want once in a while", asked)
	}

	// One that has failed is still better than none.
	draining.refusal.Store(nil)
	must(t, last.Close())
	n.connect(databaseAddr)
	must(t, draining.Close())
	n.wantRefused(databaseAddr)
	n.wantRecord(Refusal{Rule: RuleNoGateway, Protocol: "tcp", Host: "192.0.2.5", Port: 5432, Destination: "database"})
}

func TestAGatewaysRefusalIsFinal(t *testing.T) {
	n := newNode(t, database)
	one, other := n.addGateway(), n.addGateway()
	refuse := func(refusal *tunnel.Refusal) {
		one.refusal.Store(refusal)
		other.refusal.Store(refusal)
	}
	refuse(&tunnel.Refusal{Rule: "expired"})
	n.wantRefused(databaseAddr)
	n.wantRecord(Refusal{Rule: "expired", Protocol: "tcp", Host: "192.0.2.5", Port: 5432, Destination: "database"})
	if asked := one.asked.Load() + other.asked.Load(); asked != 1 {
		t.Errorf("the gateways were asked %d times", asked)
	}

	refuse(&tunnel.Refusal{Rule: "expired", Explainer: new(net.TCPConn)})
	if _, got, err := n.greet(databaseAddr); !strings.HasPrefix(got, "explained") {
		t.Errorf("got %q (%v), want the gateway's explanation", got, err)
	}
}

func TestOnlyTheNamedGatewayIsBelieved(t *testing.T) {
	n := newNode(t, database)
	former := n.addGateway()
	n.listed.Gateways[0].Enrolment = "e2"
	n.Learn(&n.listed)
	n.wantRefused(databaseAddr)
	if former.asked.Load() != 0 {
		t.Error("it was sent the request")
	}
}

func TestClosingCutsEveryTunnel(t *testing.T) {
	n := newNode(t, database)
	gateway := n.addGateway()
	idle, stalled := n.connect(databaseAddr), n.connect(databaseAddr)
	// It reads nothing, so every buffer on the way fills.
	stuck := make(chan error)
	go func() {
		_, err := stalled.Write(make([]byte, 64<<20))
		stuck <- err
	}()

	settle := n.follower.Change(n.bound.Run.GetAssignment(), false)
	wantCut(t, idle) // Nothing passes even before the cut is settled.
	settle()
	if err := <-stuck; !errors.Is(err, unix.ECONNRESET) && !errors.Is(err, unix.EPIPE) {
		t.Errorf("the stalled connection got %v", err)
	}
	n.until("the gateway has no tunnel", func() bool { return gateway.open.Load() == 0 })
	n.wantRefused(databaseAddr)
	n.wantRecord(Refusal{Rule: RuleClosed, Protocol: "tcp", Host: "192.0.2.5", Port: 5432, Destination: "database"})

	n.setOpen(true)
	wantEcho(t, n.connect(databaseAddr))
}

func TestAnotherProcessCanCutTheTunnels(t *testing.T) {
	n := newNode(t, database)
	gateway := n.addGateway()
	conn := n.connect(databaseAddr)
	must(t, gate.Cut(n.gatePath))
	wantCut(t, conn)
	n.until("the gateway has no tunnel", func() bool { return gateway.open.Load() == 0 })
	wantEcho(t, n.connect(databaseAddr))
}

func TestGrantsChangeUnderARunningSession(t *testing.T) {
	n := newNode(t, tickets, buckets)
	n.addGateway()
	standIn := n.resolve("tickets.test", 443)
	removed, kept := n.connect(standIn), n.connect(n.resolve("a.store.test", 80))
	n.wantRefused(databaseAddr)

	n.grant(buckets, database)
	wantCut(t, removed)
	wantEcho(t, kept)
	n.wantRefused(standIn)
	if reply := n.query("udp", "tickets.test", dns.TypeA); reply.Rcode != dns.RcodeNameError {
		t.Errorf("got %v", reply)
	}
	reaches := func(to netip.AddrPort) {
		testkit.Eventually(t, func() error {
			_, _, err := n.greet(to)
			return err
		})
	}
	reaches(databaseAddr)
	n.grant(tickets)
	reaches(standIn)
}

func TestConnectionsAreLimited(t *testing.T) {
	n := newNode(t, database)
	n.addGateway()
	var last net.Conn
	for range maxConnections {
		last = n.connect(databaseAddr)
	}
	n.wantRefused(databaseAddr)
	n.wantRecord(Refusal{Rule: RuleLimit, Protocol: "tcp", Host: "192.0.2.5", Port: 5432, Destination: "database"})
	must(t, last.Close())
	n.until("there is room", func() bool { return n.Stats().Connections < maxConnections })
	wantEcho(t, n.connect(databaseAddr))
}
