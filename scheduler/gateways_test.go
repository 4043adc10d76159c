package scheduler_test

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"net"
	"path"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/jwtsvid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

const tenantSecret = "tenant-0b7e1c55a9d24f6e"

// egressTenant adds a tenant that may reach the origin, and a node of its own that has the same name.
func (s *server) egressTenant(t *testing.T, name string, o *origin) *simulatedNode {
	t.Helper()
	s.apply(t, o.fleet(name))
	s.putSecret(t, name+"/key", "", tenantSecret)
	return s.readyNode(t, nodeSpec{name: name, tenancy: name})
}

// working returns a new session of a node's tenant, once it reaches the origin.
func (s *server) working(t *testing.T, n *simulatedNode, o *origin) *guest {
	t.Helper()
	g := s.guestOf(t, n, s.running(t, n.tenancy+"/main", n.name), o)
	g.awaitCredential(t, tenantSecret)
	return g
}

func TestAGatewayThatHasConfirmedAStopForwardsNoFurtherByte(t *testing.T) {
	t.Parallel()
	s, o := startServer(t, scheduler.Config{}), newOrigin(t)
	s.readyGateway(t, "one")
	s.readyGateway(t, "two")
	n := s.egressTenant(t, "acme", o)
	elsewhere := newOrigin(t)
	g, bystander := s.working(t, n, o), s.working(t, s.egressTenant(t, "globex", elsewhere), elsewhere).stream(t)
	everyone := map[string]bool{"node acme": true, "gateway one": true, "gateway two": true}

	for _, scope := range [][2]string{{api.ScopeSession, g.id}, {api.ScopePool, "acme/main"}, {api.ScopeTenant, "acme"}, {api.ScopeNode, "acme"}, {api.ScopeFleet, ""}} {
		bystander.wantOpen(t)
		// No waiting: a resume that has confirmed means that egress works.
		open := g.stream(t)
		receipt := get(s.Stops.Pause(t.Context(), stopOf(scope[0], scope[1])))(t)
		open.wantCut(t)
		if scope[0] != api.ScopeFleet {
			equal(t, "the parties to a pause of a "+scope[0], partiesOf(receipt), everyone)
		}
		equal(t, "the resume is confirmed", get(s.Stops.Resume(t.Context(), stopOf(scope[0], scope[1])))(t).GetConfirmed(), true)
	}
	bystander.wantCut(t)

	open := g.stream(t)
	equal(t, "the parties to a revoke", partiesOf(get(s.Stops.Revoke(t.Context(), stopOf(api.ScopeSession, g.id)))(t)), everyone)
	open.wantCut(t)
	wantText(t, failure(g.fetch(t, "/digest")), "rule session")

	open = s.working(t, n, o).stream(t)
	n.stop()
	revoked := get(s.Stops.Revoke(t.Context(), noWait(stopOf(api.ScopeNode, "acme"))))(t)
	testkit.Eventually(t, func() error {
		parties := partiesOf(get(s.Stops.GetReceipt(t.Context(), &pb.GetReceiptRequest{Id: revoked.GetId(), Wait: durationpb.New(0)}))(t))
		return check(parties["gateway one"] && !parties["node acme"], "the parties are %v", parties)
	})
	open.wantCut(t)
}

// An orderly close would let the gateway's kernel go on sending after the receipt.
func TestAStopResetsTheNodesConnection(t *testing.T) {
	t.Parallel()
	s, o := startServer(t, scheduler.Config{}), newOrigin(t)
	s.readyGateway(t, "out")
	g := s.working(t, s.egressTenant(t, "acme", o), o)
	open := g.stream(t)
	get(s.Stops.Pause(t.Context(), stopOf(api.ScopeSession, g.id)))(t)
	wantText(t, failure(open.lines.ReadByte()), "connection reset")
}

func TestAGatewayThatIsCutOffClosesWithinItsLease(t *testing.T) {
	t.Parallel()
	s, o := startServer(t, scheduler.Config{Lease: 3 * time.Second}), newOrigin(t)
	// The gateway knows of no other way to the server than the cable.
	cable := testkit.NewCable(t, s.addr)
	s.stop()
	s.config.Advertise = cable.Addr
	s.run(t)
	far := s.newGateway(t, "far")
	far.config.Servers = []string{cable.Addr}
	far.run(t)
	g := s.working(t, s.egressTenant(t, "acme", o), o)
	open := g.stream(t)
	wantRefusal(t, failure(s.Gateways.RemoveGateway(t.Context(), &pb.RemoveGatewayRequest{Name: "far"})), api.RefusalInUse)

	heal := cable.Hang()
	receipt := get(s.Stops.Pause(t.Context(), stopOf(api.ScopeSession, g.id)))(t)
	open.wantCut(t)
	equal(t, "the parties at the deadline", partiesOf(receipt), map[string]bool{"node acme": true, "gateway far": false})
	wantText(t, failure(g.fetch(t, "/digest")), "rule lease")
	wantText(t, scrape.Ready(t.Context(), far.metrics), "no lease")

	heal()
	testkit.Eventually(t, func() error {
		return check(get(s.Stops.GetReceipt(t.Context(), &pb.GetReceiptRequest{Id: receipt.GetId()}))(t).GetConfirmed(), "the gateway has not confirmed")
	})

	cable.Cut()
	owed := get(s.Stops.Pause(t.Context(), noWait(stopOf(api.ScopeTenant, "acme"))))(t)
	get(s.Gateways.RevokeGateway(t.Context(), &pb.RevokeGatewayRequest{Name: "far"}))(t)
	get(s.Gateways.RemoveGateway(t.Context(), &pb.RemoveGatewayRequest{Name: "far"}))(t)
	wantText(t, scrape.Ready(t.Context(), far.metrics), "no lease")
	owed = get(s.Stops.GetReceipt(t.Context(), &pb.GetReceiptRequest{Id: owed.GetId(), Wait: durationpb.New(0)}))(t)
	equal(t, "the removed gateway's line", owed.GetParties()[1], &pb.Party{Kind: api.PartyGateway, Name: "far", Removed: true})
	equal(t, "the parties without it", partiesOf(get(s.Stops.Pause(t.Context(), stopOf(api.ScopeFleet, "")))(t)), map[string]bool{"node acme": true})
}

func TestANodesKeysGetItNoSecretAndNoOtherNodesSession(t *testing.T) {
	t.Parallel()
	s, o := startServer(t, scheduler.Config{}), newOrigin(t)
	s.readyGateway(t, "out")
	honest, hostile := s.egressTenant(t, "acme", o), s.readyNode(t, nodeSpec{name: "out", tenancy: "acme"})
	theirs, own := s.working(t, honest, o), s.working(t, hostile, o)
	const sessionSecret = "session-83f1d6c0b2a74e19"
	s.putSecret(t, "acme/key", own.id, sessionSecret)
	own.awaitCredential(t, sessionSecret)

	var seen bytes.Buffer
	conn := s.dialGRPC(t, hostile.tls)
	for _, session := range []string{theirs.id, own.id} {
		at := target{tenant: "acme", pool: "acme/main", session: session, destination: "tickets"}
		for procedure := range methodsOf("bulkhead.v1", "bulkhead.wire.v1") {
			answer := &emptypb.Empty{} // It keeps every field, as unknown.
			err := callGRPC(t.Context(), conn, "", procedure, at.request(t, path.Base(procedure)), answer)
			// An error may repeat the id that was asked for, if it says the same of one that does not exist.
			said := fmt.Sprint(err)
			if session == theirs.id && strings.Contains(said, session) {
				unknown := target{tenant: "acme", pool: "acme/main", session: "s-unknown", destination: "tickets"}
				said = strings.ReplaceAll(said, session, unknown.session)
				equal(t, procedure, said, fmt.Sprint(callGRPC(t.Context(), conn, "", procedure, unknown.request(t, path.Base(procedure)), &emptypb.Empty{})))
			}
			fmt.Fprintf(&seen, "%s %s\n", get(proto.Marshal(answer))(t), said)
			if strings.HasPrefix(path.Base(procedure), "Issue") {
				equal(t, procedure+" is answered", err == nil, session == own.id)
			}
		}
	}
	echo := get(own.fetch(t, "/echo"))(t)
	equal(t, "the origin answered", strings.HasPrefix(echo, "you sent "), true)
	equal(t, "it has seen its own session", strings.Contains(seen.String(), own.id), true)
	for _, private := range []string{tenantSecret, sessionSecret, theirs.id} {
		if strings.Contains(seen.String()+echo, private) {
			t.Errorf("the node has learnt %s", private)
		}
	}

	// Its own certificate is no session's at the gateway, and no server's.
	itself := *theirs
	itself.svid = &hostile.tls.Certificates[0]
	wantText(t, failure(itself.fetch(t, "/digest")), "rule identity")
	beckon := pki.ServerToGateway(s.root, *itself.svid, pki.Gateway{Name: "out", Enrolment: own.gateway.GetEnrolment()})
	beckoning := get(tls.Dial("tcp", own.gateway.GetAddress(), beckon))(t)
	defer beckoning.Close()
	wantText(t, failure(beckoning.Read(make([]byte, 1))), "bad certificate")

	// Nor is either kind of token good for the other kind.
	nodeToken := s.joinToken(t, &pb.CreateJoinTokenRequest{Partition: &pb.Partition{Sensitivity: "internal", Tenancy: "acme"}})
	wantCode(t, failure(s.joinAsGateway(t, nodeToken, "new")), connect.CodeUnauthenticated, "is a node's")
	wantCode(t, failure(s.join(t, s.gatewayToken(t), "new", get(pki.NewKey())(t))), connect.CodeUnauthenticated, "is a gateway's")
}

func TestAGatewayDrainsAndIsRevoked(t *testing.T) {
	t.Parallel()
	s, o := startServer(t, scheduler.Config{}), newOrigin(t)
	out := s.newGateway(t, "out")
	out.config.DrainTimeout = time.Hour
	out.run(t)
	n := s.egressTenant(t, "acme", o)
	g := s.working(t, n, o)
	open := g.stream(t)

	equal(t, "the state", get(s.Gateways.DrainGateway(t.Context(), &pb.DrainGatewayRequest{Name: "out"}))(t).GetState(), api.NodeDraining)
	equal(t, "the gateways that nodes are told of", n.gateways(t), nil)
	open.wantOpen(t)
	get(s.Gateways.DrainGateway(t.Context(), &pb.DrainGatewayRequest{Name: "out", Cancel: true}))(t)
	equal(t, "and after the drain is cancelled", n.gateways(t), []*wire.GatewayAddress{g.gateway})

	// Told to stop, it sends new tunnels elsewhere. Open ones go on, and stops still reach them.
	out.signal()
	testkit.Eventually(t, func() error {
		err := failure(g.fetch(t, "/digest"))
		return check(strings.Contains(fmt.Sprint(err), "rule draining"), "a new request gave %v", err)
	})
	open.wantOpen(t)
	wantText(t, scrape.Ready(t.Context(), out.metrics), "stopping")
	get(s.Stops.Pause(t.Context(), noWait(stopOf(api.ScopeSession, g.id))))(t)
	must(t, out.wait())
	open.wantCut(t)

	// It comes back, at another port, with no token, and to a snapshot that takes several messages.
	for i := range 40 {
		s.putSecret(t, fmt.Sprint("acme/large-", i), "", strings.Repeat("x", api.MaxSecretBytes))
	}
	out.config.JoinToken, out.config.CACert = "", nil
	out.run(t)
	equal(t, "the resume is confirmed", get(s.Stops.Resume(t.Context(), stopOf(api.ScopeSession, g.id)))(t).GetConfirmed(), true)
	open = s.guestOf(t, n, g.id, o).stream(t)
	get(s.Gateways.RevokeGateway(t.Context(), &pb.RevokeGatewayRequest{Name: "out"}))(t)
	wantText(t, out.wait(), "gateway out was revoked")
	open.wantCut(t)
	equal(t, "the gateways that are left", n.gateways(t), nil)
	wantRefusal(t, failure(s.Gateways.ConfirmGateway(t.Context(), &pb.ConfirmGatewayRequest{Name: "out"})), api.RefusalNodeRevoked)
}

func TestAGatewayRotatesItsCertificateAndFollowsTheServers(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{Lease: 2 * time.Second, NodeCertificateLifetime: 24 * time.Second})
	out := s.readyGateway(t, "out")
	s.stop()
	old := get(net.FileListener(s.socket))(t) // Nobody else may take the port while the gateway still dials it.
	defer old.Close()
	s.move(t)
	s.run(t)
	get(s.Gateways.DrainGateway(t.Context(), &pb.DrainGatewayRequest{Name: "out"}))(t)
	s.awaitGateway(t, "out", api.NodeDrained)
	out.log.await(t, logLine{Message: "renewed the gateway's certificate"}, 1)
	testkit.Eventually(t, func() error {
		receipt := get(s.Stops.Pause(t.Context(), stopOf(api.ScopeFleet, "")))(t)
		return check(partiesOf(receipt)["gateway out"], "the receipt is %v", receipt)
	})
}

func TestAGatewayKeepsWorkingThroughAFailover(t *testing.T) {
	t.Parallel()
	all, o := startServers(t, 3, scheduler.Config{}), newOrigin(t)
	s := all.leader(t)
	s.readyGateway(t, "out")
	n := s.egressTenant(t, "acme", o)
	g := s.working(t, n, o)
	open := g.stream(t)

	get(s.Servers.TransferLeadership(t.Context(), &pb.TransferLeadershipRequest{}))(t)
	s.putSecret(t, "acme/key", "", "second")
	g.awaitCredential(t, "second")
	equal(t, "the gateways that the new leader names", n.gateways(t), []*wire.GatewayAddress{g.gateway})
	open.wantOpen(t)
	equal(t, "the pause is confirmed", partiesOf(get(s.Stops.Pause(t.Context(), stopOf(api.ScopePool, "acme/main")))(t))["gateway out"], true)
	open.wantCut(t)
}

func TestAGatewayShowsASessionsSVIDsAndFollowsTheSigningKeys(t *testing.T) {
	t.Parallel()
	s, o := startServer(t, scheduler.Config{}), newOrigin(t)
	s.readyGateway(t, "out")
	n := s.egressTenant(t, "acme", o)
	id := s.running(t, "acme/main", "")
	subject := s.session(t, id).GetSpiffeId()

	// shown returns who the origin is told is calling, by today's bundle.
	shown := func(as string) spiffeid.ID {
		get(s.Stops.Pause(t.Context(), stopOf(api.ScopePool, "acme/other")))(t) // Its receipt shows that the gateway has caught up.
		get(s.guestOf(t, n, id, o).fetch(t, "/digest"))(t)
		published, request := get(s.Identity.GetBundle(t.Context(), &pb.GetBundleRequest{}))(t), o.last.Load()
		bundle := get(spiffebundle.Parse(spiffeid.RequireTrustDomainFromString(published.GetTrustDomain()), []byte(published.GetSpiffeBundle())))(t)
		if as == "jwt-svid" {
			return get(jwtsvid.ParseAndValidate(strings.TrimPrefix(request.Header.Get("Authorization"), "Bearer "), bundle, []string{o.URL}))(t).ID
		}
		caller, _, err := x509svid.Verify(request.TLS.PeerCertificates, bundle)
		must(t, err)
		return caller
	}
	use := func(as string) {
		fleet := o.fleet("acme")
		fleet.Destinations[0].Credential = &pb.Credential{As: as}
		s.apply(t, fleet)
	}
	use("jwt-svid")
	equal(t, "the JWT's subject", shown("jwt-svid").String(), subject)
	get(s.Identity.RotateKeys(t.Context(), &pb.RotateKeysRequest{Compromised: true}))(t)
	equal(t, "and after its key was withdrawn", shown("jwt-svid").String(), subject)
	use("mtls")
	equal(t, "the certificate's", shown("mtls").String(), subject+"/dest/tickets")
}

func TestARecoverySuspendsGateways(t *testing.T) {
	t.Parallel()
	s, o := startServer(t, scheduler.Config{}), newOrigin(t)
	out := s.readyGateway(t, "out")
	n := s.egressTenant(t, "acme", o)
	g := s.working(t, n, o)
	spare := s.dialGRPC(t, s.enrolGateway(t, "spare"))
	told := func() string {
		answer := &emptypb.Empty{}
		testkit.Eventually(t, func() error {
			return callGRPC(t.Context(), spare, "", "/bulkhead.wire.v1.SyncService/Follow", &wire.FollowRequest{}, answer)
		})
		return string(get(proto.Marshal(answer))(t))
	}
	equal(t, "a gateway is sent the secret", strings.Contains(told(), tenantSecret), true)

	s.recoverInPlace(t)
	s.awaitGateway(t, "out", api.NodeSuspended)
	equal(t, "a suspended one is sent the secret or a session", strings.Contains(told(), tenantSecret) || strings.Contains(told(), g.id), false)
	resumed := get(s.Stops.Resume(t.Context(), noWait(stopOf(api.ScopePool, "acme/main"))))(t)
	wantText(t, callGRPC(t.Context(), spare, "", "/bulkhead.v1.IdentityService/IssueJWTSVID", &pb.IssueJWTSVIDRequest{Session: g.id, Destination: "tickets"}, &emptypb.Empty{}), "suspended")
	confirmed := func(id string) bool {
		return partiesOf(get(s.Stops.GetReceipt(t.Context(), &pb.GetReceiptRequest{Id: id, Wait: durationpb.New(0)}))(t))["gateway out"]
	}
	paused := get(s.Stops.Pause(t.Context(), noWait(stopOf(api.ScopePool, "acme/other"))))(t)
	testkit.Eventually(t, func() error { return check(confirmed(paused.GetId()), "a suspended gateway has not confirmed a pause") })
	equal(t, "it has confirmed the resume", confirmed(resumed.GetId()), false)
	wantText(t, failure(g.fetch(t, "/digest")), "rule session")
	wantText(t, scrape.Ready(t.Context(), out.metrics), "gateway confirm")

	get(s.Gateways.ConfirmGateway(t.Context(), &pb.ConfirmGatewayRequest{Name: "out"}))(t)
	testkit.Eventually(t, func() error { return check(confirmed(resumed.GetId()), "the gateway has not confirmed the resume") })
	equal(t, "the credential", get(g.fetch(t, "/digest"))(t), digestOf(tenantSecret))
}
