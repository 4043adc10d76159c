package chaos

import (
	"cmp"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
)

// These tests show, on made-up histories, that each check can fail.

func judge(t *testing.T, name string, sound bool, err error) {
	t.Helper()
	if sound != (err == nil) {
		t.Errorf("%s: the verdict is %v", name, err)
	}
}

// inTurn makes a history of pool a/p in which each call returns before the next, ten ticks later.
func inTurn(history ...operation) []operation {
	for i := range history {
		op := &history[i]
		op.pool, op.called, op.returned = "a/p", time.Duration(10*i), time.Duration(10*i+1)
		if op.outcome = cmp.Or(op.outcome, done); op.outcome == unknown {
			op.returned = never
		}
	}
	return history
}

func did(verb verb, subject set) operation { return operation{verb: verb, subject: subject} }

func mayHave(verb verb, subject set) operation {
	return operation{verb: verb, subject: subject, outcome: unknown}
}

func sawHolds(verb verb, holds set) operation {
	return operation{verb: verb, saw: poolState{holds: holds}}
}

func sawSessions(created, ended, holds set) operation {
	return operation{verb: listSessions, saw: poolState{created, ended, holds}}
}

const first, second set = 1, 2

func TestTheCheckOfLinearizability(t *testing.T) {
	refusal := operation{verb: create, subject: first, outcome: refused, saw: poolState{holds: second}}
	for name, c := range map[string]struct {
		sound   bool
		history []operation
	}{
		"a life":                          {true, inTurn(did(create, first), did(pause, second), sawSessions(first, 0, second), sawHolds(resume, second), did(stop, first), sawSessions(first, first, 0))},
		"a refusal under a hold":          {true, inTurn(did(pause, second), refusal, sawSessions(0, 0, 0))},
		"a doubtful call lands late":      {true, inTurn(mayHave(pause, first), sawHolds(listHolds, 0), sawHolds(listHolds, first))},
		"a doubtful call never lands":     {true, inTurn(mayHave(create, first), sawSessions(0, 0, 0))},
		"a doubtful call lands twice":     {false, inTurn(mayHave(pause, first), sawHolds(resume, first), sawHolds(listHolds, first))},
		"a doubtful call lands early":     {false, inTurn(sawHolds(listHolds, first), mayHave(pause, first))},
		"a doubtful call is taken back":   {false, inTurn(mayHave(create, first), sawSessions(first, 0, 0), sawSessions(0, 0, 0))},
		"a stale read":                    {false, inTurn(did(pause, first), sawHolds(listHolds, 0))},
		"a create under a hold":           {false, inTurn(did(pause, second), did(create, first))},
		"a refusal with no hold":          {false, inTurn(refusal)},
		"a stop misses a session":         {false, inTurn(did(create, first), operation{verb: stop, subject: first, outcome: refused})},
		"a resume misses a hold":          {false, inTurn(did(pause, first), did(pause, second), sawHolds(resume, first))},
		"a session ends unasked":          {false, inTurn(did(create, first), sawSessions(first, first, 0))},
		"a revoked session comes to life": {false, inTurn(did(create, first), did(revoke, second), sawHolds(resume, second), sawSessions(first, 0, 0))},
	} {
		judge(t, name, c.sound, checkLinearizable(c.history, func(porcupine.LinearizationInfo) {}))
	}
}

func TestTheCheckForLostWrites(t *testing.T) {
	for name, c := range map[string]struct {
		sound   bool
		history []operation
		final   poolState
	}{
		"all is there":      {true, inTurn(did(create, first), did(stop, first), did(pause, second)), poolState{first, first, second}},
		"a doubtful create": {true, inTurn(mayHave(create, first)), poolState{}},
		"a lifted hold":     {true, inTurn(did(pause, first), sawHolds(resume, first)), poolState{}},
		"a doubtful resume": {true, inTurn(did(pause, first), mayHave(resume, 0)), poolState{}},
		"a lost create":     {false, inTurn(did(create, first)), poolState{}},
		"a lost stop":       {false, inTurn(did(create, first), did(stop, first)), poolState{created: first}},
		"a lost hold":       {false, inTurn(sawHolds(resume, 0), did(pause, first)), poolState{}},
	} {
		judge(t, name, c.sound, checkNothingLost(c.history, c.final))
	}
}

func TestTheChecksOfPlacements(t *testing.T) {
	smt := simnode.Topology{Cores: 2, ThreadsPerCore: 2}
	nodes := []nodeSpec{{"shared", "internal", "shared", smt}, {"own", "internal", "a", smt}, {"claimable", "internal", "claimable", smt}}
	sensitivities := map[string]string{"a/p": "internal", "a/q": "internal", "b/p": "internal", "a/secret": "restricted"}
	start := func(session, node, pool, group string, cpus ...int) simnode.Event {
		return simnode.Event{Kind: simnode.Started, Session: session, Node: node, Pool: pool, Group: group, CPUs: cpus}
	}
	then := func(kind simnode.Kind, node string) simnode.Event {
		return simnode.Event{Kind: kind, Session: "x", Node: node}
	}
	as := func(kind simnode.Kind, event simnode.Event) simnode.Event {
		event.Kind = kind
		return event
	}
	x, y := start("x", "own", "a/p", "", 0), start("y", "own", "a/p", "", 0)
	for name, c := range map[string]struct {
		broken string
		events []simnode.Event
	}{
		"tenants on a shared node":    {"", []simnode.Event{start("x", "shared", "a/p", "", 0), start("y", "shared", "b/p", "", 1)}},
		"a group on one core":         {"", []simnode.Event{start("x", "own", "a/p", "g", 0), start("y", "own", "a/p", "g", 2)}},
		"a core that is used again":   {"", []simnode.Event{start("x", "own", "a/p", "", 0), then(simnode.Ended, "own"), start("y", "own", "a/p", "", 0)}},
		"a second start":              {"once", []simnode.Event{start("x", "own", "a/p", "", 0), then(simnode.Ended, "own"), start("x", "shared", "a/p", "", 0)}},
		"another sensitivity":         {"P1", []simnode.Event{start("x", "own", "a/secret", "", 0)}},
		"another's node":              {"P1", []simnode.Event{start("x", "own", "b/p", "", 0)}},
		"another's claim":             {"P1", []simnode.Event{start("x", "claimable", "a/p", "", 0), then(simnode.Ended, "claimable"), start("y", "claimable", "b/p", "", 1)}},
		"strangers on SMT siblings":   {"P2", []simnode.Event{start("x", "own", "a/p", "", 0), start("y", "own", "a/p", "", 2)}},
		"one group name in 2 pools":   {"P2", []simnode.Event{start("x", "own", "a/p", "g", 0), start("y", "own", "a/q", "g", 0)}},
		"a frozen session's core":     {"P2", []simnode.Event{start("x", "own", "a/p", "", 0), then(simnode.Frozen, "own"), start("y", "own", "a/p", "", 0)}},
		"a parked session's core":     {"", []simnode.Event{x, as(simnode.Parked, x), y}},
		"a wake on a stranger's core": {"P2", []simnode.Event{x, as(simnode.Parked, x), y, as(simnode.Woken, x)}},
		"a booting VM's core":         {"P2", []simnode.Event{as(simnode.Booted, x), y}},
		"a warm VM on another's node": {"P1", []simnode.Event{as(simnode.Booted, start("x", "own", "b/p", "", 0))}},
		"a session that is unpinned":  {"P2", []simnode.Event{start("x", "own", "a/p", "")}},
	} {
		judge(t, name+", once", c.broken != "once", checkRunsOnce(c.events))
		judge(t, name+", P1", c.broken != "P1", checkPartitions(c.events, nodes, func(pool string) string { return sensitivities[pool] }))
		judge(t, name+", P2", c.broken != "P2", checkCores(c.events, nodes))
	}
}

func TestTheCheckOfClaims(t *testing.T) {
	vm := func(kind simnode.Kind, cause simnode.Cause) simnode.Event {
		return simnode.Event{Kind: kind, Cause: cause, Session: "w", Node: "n", Pool: "a/p"}
	}
	claim := func(node, pool string) simnode.Event {
		return simnode.Event{Kind: simnode.Started, Session: "x", Node: node, Pool: pool, WarmVM: "w"}
	}
	booted, ready, own := vm(simnode.Booted, ""), vm(simnode.Parked, ""), claim("n", "a/p")
	for name, c := range map[string]struct {
		sound  bool
		events []simnode.Event
	}{
		"once":             {true, []simnode.Event{booted, ready, vm(simnode.Ended, simnode.Unlisted), own}},
		"twice":            {false, []simnode.Event{booted, ready, own, own}},
		"while it boots":   {false, []simnode.Event{booted, own}},
		"a retired one":    {false, []simnode.Event{booted, ready, vm(simnode.Ended, simnode.Revoked), own}},
		"a parked session": {false, []simnode.Event{vm(simnode.Started, ""), ready, own}},
		"another pool's":   {false, []simnode.Event{booted, ready, claim("n", "a/q")}},
		"another node's":   {false, []simnode.Event{booted, ready, claim("m", "a/p")}},
	} {
		_, err := checkClaims(c.events)
		judge(t, name, c.sound, err)
	}
}

func TestTheCheckOfStops(t *testing.T) {
	// The pool is held from 5 to 10.
	history := inTurn(operation{verb: pause, subject: first, inForce: 5}, sawHolds(resume, first))
	for name, c := range map[string]struct {
		sound          bool
		frozen, thawed time.Duration
	}{
		"in time":       {true, 5, 11},
		"frozen late":   {false, 6, 11},
		"thawed early":  {false, 4, 9},
		"a short blink": {false, 1, 2},
	} {
		event := func(kind simnode.Kind, at time.Duration) simnode.Event {
			return simnode.Event{Kind: kind, Session: "x", Pool: "a/p", At: at}
		}
		_, err := checkStopsHold(history, []simnode.Event{event(simnode.Started, 0), event(simnode.Frozen, c.frozen), event(simnode.Thawed, c.thawed)})
		judge(t, name, c.sound, err)
		_, err = checkStopsHold(history, []simnode.Event{event(simnode.Booted, 0), event(simnode.Parked, c.frozen), event(simnode.Woken, c.thawed)})
		judge(t, name+", by parking", c.sound, err)
	}
}
