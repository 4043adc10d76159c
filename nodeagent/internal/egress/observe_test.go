package egress

import (
	"slices"
	"testing"

	"github.com/miekg/dns"
)

type nameObserver struct {
	unobserved
	names chan string
}

func (o nameObserver) LookedUp(name string) { o.names <- name }

func TestAnObserverSeesEveryNameThatTheGuestCouldChoose(t *testing.T) {
	n, observer := newNode(t, tickets, buckets, special), nameObserver{names: make(chan string, 16)}
	n.stopAgent()
	n.Observer = func(string) Observer { return observer }
	var err error
	n.follower, err = n.Bind(n.bound)
	must(t, err)

	for _, name := range []string{"tickets.test", "special.store.test", "data.store.test", "data.tickets.test", `a\010b.test`} {
		n.query("tcp", name, dns.TypeTXT)
	}
	var seen []string
	for len(observer.names) > 0 {
		seen = append(seen, <-observer.names)
	}
	if want := []string{"data.store.test.", "data.tickets.test.", `a\010b.test.`}; !slices.Equal(seen, want) {
		t.Errorf("it saw %q, want %q", seen, want)
	}
}
