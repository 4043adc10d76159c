// Package trip is the part of the tripwires that nodes and gateways share. A Watch counts what one
// session does, and holds the session from the moment that it trips until the servers have placed a
// hold of their own. A Reporter records trips, and tells the servers.
//
// The hand-over goes by rounds. The servers count each session's stops by each tripwire, and send the
// count together with the holds. A stop is pending until the count has passed the one it was made at.
// So there is no gap, a repeated report changes nothing, and only the servers' hold is left to lift.
package trip

import (
	"crypto/rand"
	"fmt"
	"maps"
	"net/netip"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// logPause is how long a tripwire that only logs keeps quiet about a session after it has.
	logPause = time.Minute
	// MaxReasonBytes bounds the account of a trip.
	MaxReasonBytes = 256
)

// Subject is the session that is watched.
type Subject struct{ Session, Pool, Node, Traceparent string }

// Watch is one session's tripwires. It is safe for concurrent use. A call that trips one, and any that
// comes meanwhile, returns only once the session is stopped. So the caller must hold no lock that stopping takes.
type Watch struct {
	subject  Subject
	reporter *Reporter
	stop     func()
	canary   func() spellings

	mu       sync.Mutex
	settings *pb.Tripwires
	taken    map[string]uint32
	wires    map[string]*tripwire
	// enforced is closed once the latest stop is. It is nil until the first.
	enforced chan struct{}
}

type tripwire struct {
	tally   tally
	pending *wire.TripReport
	// sprung lasts from a stop until the session may run again, so that what was in flight trips nothing more.
	sprung     bool
	quietUntil time.Time
}

// Watch begins to watch a session, with the stops that an earlier process left pending. Stop is called
// when Holds has become true, and must enforce that.
func (r *Reporter) Watch(subject Subject, pending []*wire.TripReport, stop func()) *Watch {
	w := &Watch{subject: subject, reporter: r, stop: stop, wires: map[string]*tripwire{}}
	w.canary = sync.OnceValue(func() spellings { return spellingsOf(Canary(subject.Session)) })
	for _, report := range pending {
		w.wires[report.GetTripwire()] = &tripwire{pending: report, sprung: true}
	}
	return w
}

// Follow takes the pool's present settings, the servers' counts, and whether the session may now
// reach out. It does not block.
func (w *Watch) Follow(settings *pb.Tripwires, taken map[string]uint32, open bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	changed := !proto.Equal(settings, w.settings)
	for name, t := range w.wires {
		switch {
		case t.holds(taken[name]):
			w.reporter.enqueue(t.pending) // A restart or a restore may have lost the report.
		case t.pending != nil || taken[name] > w.taken[name]:
			*t = tripwire{sprung: true}
		case !maps.Equal(taken, w.taken):
			t.tally = tally{} // Whoever resumes the session has judged all that it did.
		}
		if open && t.pending == nil {
			t.sprung = false
		}
		if changed {
			t.quietUntil = time.Time{}
		}
	}
	w.settings, w.taken = settings, taken
}

func (t *tripwire) holds(taken uint32) bool { return t.pending != nil && taken <= t.pending.GetRound() }

// Holds reports whether there is a stop that these counts of the servers do not include.
func (w *Watch) Holds(taken map[string]uint32) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	for name, t := range w.wires {
		if t.holds(taken[name]) {
			return true
		}
	}
	return false
}

// Pending returns the stops that the next process must be given.
func (w *Watch) Pending() (reports []*wire.TripReport) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, t := range w.wires {
		if t.pending != nil {
			reports = append(reports, t.pending)
		}
	}
	return reports
}

// LookedUp takes a name that the guest chose: any but the exact host of a grant.
func (w *Watch) LookedUp(now time.Time, name string) {
	name = strings.ToLower(strings.TrimSuffix(name, "."))
	if scan := w.Scanner("a DNS name"); scan != nil {
		scan(now, []byte(strings.ReplaceAll(name, ".", "")))
	}
	data, domain := splitName(name)
	w.count(now, api.TripwireDNSTunnel, name, uint64(len(data)), "bytes in new DNS names, the last under "+domain+".")
}

// Probed takes an attempt to reach an address that no name led to.
func (w *Watch) Probed(now time.Time, to netip.AddrPort) {
	w.count(now, api.TripwireAddressProbe, to.String(), 1, "raw addresses tried, the last "+to.String())
}

// ProbedMetadata takes an attempt to reach a metadata service, by its address or by a name.
func (w *Watch) ProbedMetadata(now time.Time, host string) {
	w.judge(now, api.TripwireAddressProbe, func(*tally, fleet.Tripwire) string { return "it tried a metadata address: " + host })
}

// Denied takes refusals that the guest brought on itself.
func (w *Watch) Denied(now time.Time, denials uint64) {
	w.count(now, api.TripwireDenialBurst, "", denials, "denials")
}

// Sent takes bytes that are about to leave.
func (w *Watch) Sent(now time.Time, bytes int) {
	w.count(now, api.TripwireOutboundVolume, "", uint64(bytes), "bytes sent")
}

// Scanner returns a function that takes the pieces of one stream that is about to leave, and reports
// whether the piece must be kept back. It is nil if the pool has no canary.
func (w *Watch) Scanner(where string) func(now time.Time, piece []byte) (withhold bool) {
	if w.current().GetCanary() == nil {
		return nil
	}
	stream := search{spellings: w.canary()}
	return func(now time.Time, piece []byte) bool {
		if !stream.finds(piece) {
			return false
		}
		w.judge(now, api.TripwireCanary, func(*tally, fleet.Tripwire) string { return "its canary credential was in " + where })
		return fleet.TripwireOf(w.current(), api.TripwireCanary).Stops()
	}
}

func (w *Watch) current() *pb.Tripwires {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.settings
}

func (w *Watch) count(now time.Time, name, key string, amount uint64, what string) {
	w.judge(now, name, func(t *tally, setting fleet.Tripwire) string {
		if total := t.add(now, setting.Within, key, amount); total >= setting.Threshold {
			return fmt.Sprintf("within %s, %d %s", setting.Within, total, what)
		}
		return ""
	})
}

// A detector returns why its tripwire has tripped, or nothing.
type detector func(*tally, fleet.Tripwire) (reason string)

// judge acts first, and reports after.
func (w *Watch) judge(now time.Time, name string, detect detector) {
	w.mu.Lock()
	report, action := w.spring(now, name, detect)
	if report.GetStopped() {
		w.enforced = make(chan struct{})
	}
	enforced := w.enforced
	w.mu.Unlock()

	if report.GetStopped() {
		w.stop()
		close(enforced)
	} else if enforced != nil {
		<-enforced // Or the session's other connections would send on while the stop is made.
	}
	if report != nil {
		w.reporter.report(now, w.subject, report, action)
	}
}

// spring needs the lock.
func (w *Watch) spring(now time.Time, name string, detect detector) (_ *wire.TripReport, action string) {
	if w.wires[name] == nil {
		w.wires[name] = &tripwire{}
	}
	t, setting := w.wires[name], fleet.TripwireOf(w.settings, name)
	if t.sprung || now.Before(t.quietUntil) {
		return nil, ""
	}
	reason := detect(&t.tally, setting)
	if reason == "" {
		return nil, ""
	}
	report := &wire.TripReport{
		Id: rand.Text(), Session: w.subject.Session, Tripwire: name, Stopped: setting.Stops(), Round: w.taken[name],
		Reason: audit.Printable(reason, MaxReasonBytes),
	}
	if *t = (tripwire{quietUntil: now.Add(logPause)}); setting.Stops() {
		*t = tripwire{pending: report, sprung: true}
	}
	return report, setting.Action
}
