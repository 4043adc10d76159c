package state_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func putSecret(tenant, session, name, sealed string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_PutSecret{PutSecret: &wire.SealedSecret{Tenant: tenant, Session: session, Name: name, Sealed: []byte(sealed)}}}
}

func deleteSecret(tenant, session, name string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_DeleteSecret{DeleteSecret: &wire.DeleteSecret{Tenant: tenant, Session: session, Name: name}}}
}

func (r *rig) admitGateway(name string) []*wire.Command {
	token := []byte("gateway " + name)
	return []*wire.Command{
		{Kind: &wire.Command_AddJoinGrant{AddJoinGrant: &wire.JoinGrant{TokenHash: token, Gateway: true, ExpiresUnixNano: r.now.Add(time.Hour).UnixNano()}}},
		{Kind: &wire.Command_JoinGateway{JoinGateway: &wire.JoinNode{TokenHash: token, Name: name, KeyHash: []byte(name)}}},
	}
}

func (r *rig) changeGateway(name string, change *wire.ChangeGateway) *wire.Command {
	r.store.Read(func(s *state.State) {
		gateway, _ := s.Gateway(name)
		change.Name, change.Enrolment = name, state.GatewayIdentity(gateway).Enrolment
	})
	return &wire.Command{Kind: &wire.Command_ChangeGateway{ChangeGateway: change}}
}

// regrant gives a destination to the pools that granted picks, and takes it from the others.
func (r *rig) regrant(granted func() bool) *wire.Command {
	set := &wire.SetFleet{}
	r.store.Read(func(s *state.State) {
		current, revision := s.Fleet()
		set.Fleet, set.BaseRevision = proto.CloneOf(current.Spec), revision
	})
	set.Fleet.Destinations = nil
	for _, tenant := range set.Fleet.Tenants {
		set.Fleet.Destinations = append(set.Fleet.Destinations, &pb.Destination{Tenant: tenant.Name, Name: "d", Url: "https://d.test"})
	}
	for _, pool := range set.Fleet.Pools {
		if pool.Tools = nil; granted() {
			pool.Tools = []string{"d/read"}
		}
	}
	return &wire.Command{Kind: &wire.Command_SetFleet{SetFleet: set}}
}

// egress draws commands about grants, secrets and gateways. A gateway may have a node's name.
func (g *generator) egress() []*wire.Command {
	tenant, session, name, gateway := pick(g, "a", "a", "b", "c"), pick(g, "", g.session().GetId()), pick(g, "k", "l"), pick(g, "n1", "g2")
	switch g.below(6) {
	case 0:
		return []*wire.Command{deleteSecret(tenant, session, name)}
	case 1:
		return g.admitGateway(gateway)
	case 2:
		return []*wire.Command{g.changeGateway(gateway, pick(g,
			&wire.ChangeGateway{Change: &wire.ChangeGateway_Address{Address: "g.test:1"}}, &wire.ChangeGateway{Change: &wire.ChangeGateway_Draining{Draining: g.oneIn(2)}},
			&wire.ChangeGateway{Change: &wire.ChangeGateway_Confirm{Confirm: true}}, &wire.ChangeGateway{Change: &wire.ChangeGateway_Revoke{Revoke: true}},
			&wire.ChangeGateway{Change: &wire.ChangeGateway_Remove{Remove: true}},
		))}
	case 3:
		id := fmt.Sprint("own", len(g.log))
		command := create("", tenant+"/x", id)
		command.GetCreateSessions().Secrets = []*wire.SealedSecret{{Tenant: pick(g, tenant, tenant, "b"), Session: id, Name: name}}
		return []*wire.Command{command}
	}
	return []*wire.Command{putSecret(tenant, session, name, fmt.Sprint(len(g.log)))}
}

// mirror is what a gateway knows that is told all the news, and nothing else.
type mirror struct {
	cursor  state.EgressCursor
	index   uint64
	entries map[state.Owner]state.EgressEntry
	held    []string
}

func (m *mirror) catchUp(s *state.State) {
	news := s.EgressSince(&m.cursor)
	if news == nil {
		return
	}
	if m.index, m.held = news.Position.GetIndex(), nil; news.Whole {
		m.entries = map[state.Owner]state.EgressEntry{}
	}
	for _, entry := range news.Entries {
		m.entries[entry.Owner] = entry
	}
	for _, scope := range news.Held {
		m.held = append(m.held, scopeText(scope))
	}
}

// compare judges the mirror by what the API shows of each session.
func (m *mirror) compare(t tester, s *state.State, seen map[string]int) {
	current, _ := s.Fleet()
	want, got := map[string]string{}, map[string]string{}
	for session := range s.Sessions(0) {
		described, secrets := s.Describe(session), s.Secrets(state.Owner{Session: session.ID})
		if api.Ended(described.State) && len(secrets) > 0 {
			t.Fatalf("session %s has ended, and has secrets", session.ID)
		}
		if described.Node != "" && !api.Ended(described.State) && !session.Termination.GetRevoke() && !session.Termination.GetWithoutThaw() &&
			len(current.Pools[described.Pool].Spec.Tools) > 0 {
			want[session.ID] = fmt.Sprint(described.Node, len(described.Holds) > 0, secrets)
			seen["a session's secret"] += len(secrets)
			for _, hold := range described.Holds {
				seen["held by "+hold.Scope.Kind]++
				seen["held by "+hold.Kind]++
			}
		}
	}
	for _, tenant := range []string{"a", "b", "c"} {
		owner := state.Owner{Tenant: tenant}
		if want[tenant], got[tenant] = fmt.Sprint(s.Secrets(owner)), fmt.Sprint(m.entries[owner].Secrets); current.Tenants[tenant] == nil {
			want[tenant] = "[]"
		}
	}
	for owner, entry := range m.entries {
		if pool := entry.Spec.GetPool(); entry.Spec != nil {
			over := []string{"fleet", "tenant " + strings.Split(pool, "/")[0], "pool " + pool, "node " + entry.Node}
			held := entry.Held || slices.ContainsFunc(over, func(scope string) bool { return slices.Contains(m.held, scope) })
			got[owner.Session] = fmt.Sprint(entry.Node, held, entry.Secrets)
		}
	}
	if !maps.Equal(got, want) {
		t.Fatalf("the gateway knows %v, want %v", got, want)
	}
}

func TestGatewaysKeepUpWithRandomHistories(t *testing.T) {
	t.Parallel()
	seen := map[string]int{}
	for seed := range 40 {
		h := rapid.Custom(func(t *rapid.T) history { return recordWithGateways(t, seen) }).Example(seed)
		for cut := seed % 25; cut < len(h.snapshots); cut += 25 {
			h.replayFrom(t, cut)
		}
	}
	for _, event := range []string{"held by session", "held by pool", "held by node", "held by ramp", "a session's secret", "a gateway in a receipt"} {
		if seen[event] == 0 {
			t.Errorf("no history reached %q, so the generator has become too tame", event)
		}
	}
}

// recordWithGateways follows each batch of an ordinary history with one about egress.
func recordWithGateways(t *rapid.T, seen map[string]int) history {
	h := history{snapshots: []*state.Snapshot{state.NewStore().Snapshot()}}
	dice := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "egress"), 0))
	var prompt, lagging mirror
	observe := func(r *rig, results []state.Result) {
		h.snapshots, h.transcripts = append(h.snapshots, r.store.Snapshot()), append(h.transcripts, transcript(results))
		r.store.Read(func(s *state.State) {
			for _, m := range []*mirror{&prompt, &lagging}[:1+dice.IntN(5)/4] {
				m.catchUp(s)
				m.compare(t, s, seen)
			}
			lease := s.GatewayLeasePosition().GetIndex()
			for _, result := range results {
				if result.Stop == nil || result.Receipt == nil {
					continue
				}
				parties := result.Receipt.Parties
				seen["a gateway in a receipt"] += len(s.Gateways())
				if lease < result.Receipt.Position.Index || len(parties) != len(result.Stop.Nodes)+len(s.Gateways()) {
					t.Fatalf("a lease at %d and gateways %v do not cover %v", lease, s.Gateways(), result.Receipt)
				}
			}
			if prompt.index < lease {
				t.Fatalf("a lease names %d, and the stream stays at %d", lease, prompt.index)
			}
		})
	}
	h.log = play(t, 35, func(r *rig, _ *wire.Batch, results []state.Result) {
		observe(r, results)
		g := &generator{rig: r, dice: dice}
		commands := g.egress()
		if g.oneIn(3) {
			commands = append(commands, r.regrant(func() bool { return !g.oneIn(5) }))
		}
		observe(r, r.do(commands...))
	}).log
	return h
}

func TestAWideHoldCostsAGatewayNothingForEachSession(t *testing.T) {
	r := newFleet(t, roomy())
	r.must(r.regrant(func() bool { return true }))
	r.run("s1", "a/x")
	var cursor state.EgressCursor
	news := func() (news *state.EgressNews) {
		r.store.Read(func(s *state.State) { news = s.EgressSince(&cursor) })
		return news
	}
	news()
	r.must(pause("tenant a"))
	if got := news(); got.Whole || len(got.Entries) > 0 || len(got.Held) != 1 {
		t.Errorf("a pause gave %+v", got)
	}
	r.must(grant("spare", "internal", "shared", r.now.Add(time.Hour)))
	if got := news(); got != nil {
		t.Errorf("a join token gave %+v", got)
	}
}

func TestAGatewayLetsSessionsGoAsARampDoes(t *testing.T) {
	r := newFleet(t, roomy())
	r.must(r.regrant(func() bool { return true }))
	r.run("s1", "a/x")
	r.run("s2", "a/x")
	var m mirror
	follow := func(want string, commands ...*wire.Command) {
		t.Helper()
		r.must(commands...)
		r.expect(want)
		r.store.Read(func(s *state.State) {
			m.catchUp(s)
			m.compare(t, s, map[string]int{})
		})
	}
	follow("s1:paused s2:paused", pause("pool a/x"))
	follow("s1:paused s2:paused", gradually(resume("pool a/x"), api.HoldOperator))
	follow("s1:running s2:paused", r.steps(1)...)
	follow("s1:running s2:running", resume("pool a/x"))
}

func TestSecretsAndGatewaysAreBounded(t *testing.T) {
	r := newFleet(t, roomy())
	r.must(create("", "a/x", "s1"))
	for session, limit := range map[string]int{"": 256, "s1": state.MaxSessionSecrets} {
		for i := range limit {
			r.must(putSecret("a", session, fmt.Sprint("k", i), "v"))
		}
		r.failsSaying(fmt.Sprint("may have ", limit), putSecret("a", session, "more", "v"))
		r.must(putSecret("a", session, "k0", "replaced"))
	}

	large := strings.Repeat("x", 33<<20)
	r.must(putSecret("a", "s1", "k0", large))
	r.failsSaying("may have 64 MiB", putSecret("a", "", "k0", large))
	r.must(stop("s1", 0), putSecret("a", "", "k0", large))

	for i := range 64 {
		r.must(r.admitGateway(fmt.Sprint("g", i))...)
	}
	more := r.admitGateway("more")
	r.must(more[0])
	r.failsSaying("the limit", more[1])
	remove := r.changeGateway("g0", &wire.ChangeGateway{Change: &wire.ChangeGateway_Remove{Remove: true}})
	r.refused(api.RefusalInUse, remove)
	r.must(r.changeGateway("g0", &wire.ChangeGateway{Change: &wire.ChangeGateway_Revoke{Revoke: true}}), remove, more[1])
}
