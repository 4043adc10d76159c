package egress

import (
	"bytes"
	"fmt"
	"os"
	"testing"

	"github.com/miekg/dns"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/gate"
)

func TestOnlyGrantedNamesAreAnswered(t *testing.T) {
	n := newNode(t, tickets, buckets, database)
	for _, network := range []string{"udp", "tcp"} {
		for _, c := range []struct {
			name          string
			kind          uint16
			code, answers int
		}{
			{"tickets.test", dns.TypeA, dns.RcodeSuccess, 1},
			{"TicKets.Test", dns.TypeA, dns.RcodeSuccess, 1},
			{"a.store.test", dns.TypeA, dns.RcodeSuccess, 1},
			{"tickets.test", dns.TypeAAAA, dns.RcodeSuccess, 0},
			{"tickets.test", dns.TypeTXT, dns.RcodeSuccess, 0},
			{"data.tickets.test", dns.TypeA, dns.RcodeNameError, 0},
			{"store.test", dns.TypeA, dns.RcodeNameError, 0},
			{"xstore.test", dns.TypeA, dns.RcodeNameError, 0},
			{"*.store.test", dns.TypeA, dns.RcodeNameError, 0},
			{`a\.store.test`, dns.TypeA, dns.RcodeNameError, 0},
			{`a\010b.store.test`, dns.TypeA, dns.RcodeNameError, 0},
			{"192.0.2.5", dns.TypeA, dns.RcodeNameError, 0},
			{"other.test", dns.TypeTXT, dns.RcodeNameError, 0},
		} {
			if reply := n.query(network, c.name, c.kind); reply.Rcode != c.code || len(reply.Answer) != c.answers {
				t.Errorf("%s over %s: got %v", c.name, network, reply)
			}
		}
	}
	n.wantRecord(Refusal{Rule: RuleHost, Protocol: "dns", Host: "other.test", Query: "TXT"})
	if a, b := n.resolve("tickets.test", 0), n.resolve("TICKETS.test", 0); a != b || a == n.resolve("a.store.test", 0) {
		t.Errorf("one name has %s and %s, or two have the same", a, b)
	}
}

func TestAddressesAndTheCAOutlastTheAgent(t *testing.T) {
	n := newNode(t, tickets, buckets)
	n.addGateway()
	bucket, ticket, ca := n.resolve("b.store.test", 80), n.resolve("tickets.test", 443), n.bound.Run.GetCaCertificate()
	path := n.follower.(*session).standIns.path
	n.stopAgent()
	n.wantRefused(ticket)

	torn, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	must(t, err)
	fmt.Fprint(torn, "a-long-name-that-a-crash-cut-short.store.te")
	must(t, torn.Close())
	n.startAgent()
	// The guest does not ask again.
	if _, got, err := n.greet(bucket); got != "b.store.test:80 as buckets.s-1 with []" {
		t.Errorf("got %q (%v)", got, err)
	}
	later := n.resolve("c.store.test", 80)
	n.stopAgent()
	n.startAgent()
	if n.resolve("tickets.test", 443) != ticket || n.resolve("c.store.test", 80) != later || later == bucket {
		t.Error("an address has moved")
	}
	if len(ca) == 0 || !bytes.Equal(n.follower.(*session).ca.CertificateDER(), ca) {
		t.Error("the CA has changed")
	}
}

func TestMadeUpNamesCrowdOutNoGrant(t *testing.T) {
	n := newNode(t, tickets, buckets)
	for i := range maxNames {
		n.resolve(fmt.Sprintf("b%d.store.test", i), 80)
	}
	if reply := n.query("udp", "more.store.test", dns.TypeA); reply.Rcode != dns.RcodeServerFailure {
		t.Errorf("got %v", reply)
	}
	n.wantRecord(Refusal{Rule: RuleLimit, Protocol: "dns", Host: "more.store.test", Query: "A"})
	n.resolve("b0.store.test", 80)
	n.resolve("tickets.test", 443)
}

func TestBadQueriesAreRefusedAndDoNoHarm(t *testing.T) {
	n := newNode(t, tickets)
	conn, err := n.dial("udp", gate.DNSAddr)
	must(t, err)
	fmt.Fprint(conn, "junk")
	n.wantRecord(Refusal{Rule: RuleProtocol, Protocol: "dns"})
	for _, query := range []*dns.Msg{{}, new(dns.Msg).SetUpdate("tickets.test.")} {
		reply, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(query, &dns.Conn{Conn: conn})
		if err != nil || reply.Rcode != dns.RcodeRefused {
			t.Errorf("got %v (%v)", reply, err)
		}
	}
	for range maxDNSConnections + 1 {
		_, _ = n.dial("tcp", gate.DNSAddr)
	}
	n.wantRecord(Refusal{Rule: RuleLimit, Protocol: "dns"})
	n.resolve("tickets.test", 443)
}

func TestRefusalsThatAreNotRecordedAreCounted(t *testing.T) {
	n := newNode(t)
	const asked = 4 * recordBurst
	for range asked {
		n.query("udp", "other.test", dns.TypeA)
	}
	n.until("all are accounted for, and not one by one", func() bool {
		n.mu.Lock()
		defer n.mu.Unlock()
		var total uint64
		for _, r := range n.recorded {
			total += max(r.Dropped, 1)
		}
		return total == asked && len(n.recorded) < asked && n.Stats().Refusals == asked
	})
}
