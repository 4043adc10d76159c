package scheduler_test

import (
	"bytes"
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/uplink"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// linkedNode is a simulatedNode with the node agent's own uplink, and a listener for the servers.
type linkedNode struct {
	*simulatedNode
	bulkheadv1connect.UnimplementedGuestServiceHandler
	link *uplink.Link
	// stored is what a restart would find on disk, and diskFull keeps it as it is.
	stored   atomic.Pointer[wire.Enrolment]
	diskFull atomic.Bool
	// forgetful keeps the node to the addresses that it was given.
	forgetful bool
	ended     chan error

	extending sync.Mutex
	until     time.Duration
	lapses    int
}

// joined returns a node of a tenant of the same name, which is yet to boot.
func (s *server) joined(t *testing.T, name string) *linkedNode {
	t.Helper()
	s.apply(t, tenantFleet(name))
	token := s.joinToken(t, &pb.CreateJoinTokenRequest{Partition: &pb.Partition{Sensitivity: "internal", Tenancy: name}})
	n := &linkedNode{simulatedNode: s.enrol(t, token, nodeSpec{name: name})}
	own := n.tls.Certificates[0]
	n.stored.Store(&wire.Enrolment{
		Name: name, Root: s.root.Raw, Certificate: own.Certificate[0], Key: get(pki.EncodeKey(own.PrivateKey.(crypto.Signer)))(t),
	})
	return n
}

func (n *linkedNode) save(enrolment *wire.Enrolment) error {
	if n.diskFull.Load() {
		return errors.New("the disk is full")
	}
	n.stored.Store(proto.CloneOf(enrolment))
	return nil
}

// boot runs the node from what it has stored.
func (n *linkedNode) boot(t *testing.T, addrs ...string) {
	n.link = get(uplink.New(uplink.Config{Enrolment: proto.CloneOf(n.stored.Load()), Save: n.save, Servers: addrs}))(t)
	listener, mux := listen(t), http.NewServeMux()
	n.sync, n.offer.Address, n.ended = n.link.Sync, listener.Addr().String(), make(chan error, 1)
	mux.Handle(wireconnect.NewBeckonServiceHandler(n.link))
	mux.Handle(bulkheadv1connect.NewGuestServiceHandler(n))
	config := lease.Config{Servers: n.sync, Holder: n, Learn: n.link.Learn}
	if n.forgetful {
		config.Learn = nil
	}

	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	n.stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(n.stop)
	// It goes on serving after a revocation, as a hostile node would.
	running.Go(func() { _ = transport.Serve(ctx, listener, n.link.Listener(), mux, zerolog.Nop()) })
	running.Go(func() {
		defer n.link.Close()
		group, ctx := errgroup.WithContext(ctx)
		group.Go(func() error { return n.link.Run(ctx) })
		group.Go(func() error {
			register := func(ctx context.Context) error { return failure(n.sync.Register(ctx, n.offer)) }
			if err := lease.Retry(ctx, zerolog.Nop(), "register", register); err != nil {
				return err
			}
			return lease.Run(ctx, config)
		})
		for ctx.Err() == nil {
			select {
			case <-n.news:
				_ = lease.Retry(ctx, zerolog.Nop(), "report", n.report)
			case <-ctx.Done():
			}
		}
		n.ended <- group.Wait()
	})
}

func (n *linkedNode) Extend(_ context.Context, until time.Duration) error {
	n.extending.Lock()
	defer n.extending.Unlock()
	if n.until != 0 && host.Uptime() > n.until {
		n.lapses++
	}
	n.until = until
	return nil
}

// awaitExtension waits for one that was asked for after the call, and returns how often the lease has lapsed.
func (n *linkedNode) awaitExtension(t *testing.T, length time.Duration) (lapses int) {
	t.Helper()
	earliest := host.Uptime() + length
	testkit.Eventually(t, func() error {
		n.extending.Lock()
		defer n.extending.Unlock()
		lapses = n.lapses
		return check(n.until > earliest, "the lease has not been extended")
	})
	return lapses
}

// Download sends one message, and never ends.
func (n *linkedNode) Download(ctx context.Context, _ *pb.DownloadRequest, stream *connect.ServerStream[pb.DownloadResponse]) error {
	err := stream.Send(&pb.DownloadResponse{})
	<-ctx.Done()
	return err
}

func (s *server) download(t *testing.T, session string) *connect.ServerStreamForClient[pb.DownloadResponse] {
	t.Helper()
	stream := get(s.Guest.Download(t.Context(), &pb.DownloadRequest{Session: session, Path: "/"}))(t)
	if !stream.Receive() {
		t.Fatalf("the server cannot reach the node: %v", stream.Err())
	}
	return stream
}

func (n *linkedNode) awaitRotation(t *testing.T) (replaced *x509.Certificate) {
	t.Helper()
	replaced = n.link.Certificate()
	testkit.Eventually(t, func() error { return check(n.link.Certificate() != replaced, "the certificate has not been renewed") })
	if bytes.Equal(n.link.Certificate().RawSubjectPublicKeyInfo, replaced.RawSubjectPublicKeyInfo) {
		t.Error("the new certificate is for the old key")
	}
	return replaced
}

func awaitExpiry(leaf *x509.Certificate) { <-time.After(time.Until(leaf.NotAfter) + time.Second) }

func TestNodesRideOutTheLossOfAHungLeader(t *testing.T) {
	t.Parallel()
	const length = 10 * time.Second
	all := startServers(t, 3, scheduler.Config{Lease: length})
	leader := all.leader(t)
	others := all.without(leader)
	direct, forwarded := leader.joined(t, "direct"), leader.joined(t, "forwarded")
	// One node can reach only the leader at first, by a cable that will hang. The other never calls the leader.
	cable, spare := testkit.NewCable(t, leader.addr), testkit.NewCable(t, others[0].addr)
	heal := spare.Hang()
	direct.forgetful, forwarded.forgetful = true, true
	direct.boot(t, cable.Addr, spare.Addr)
	forwarded.boot(t, others.addrs()...)
	leader.running(t, "direct/main", "")
	leader.running(t, "forwarded/main", "")
	heal()

	cable.Hang()
	leader.stop()
	lost := time.Now()
	for _, n := range []*linkedNode{direct, forwarded} {
		equal(t, "the lapses of node "+n.name, n.awaitExtension(t, length), 0)
		t.Logf("node %s had a new lease %s after the leader was lost", n.name, time.Since(lost))
	}
	// A new leader's receipts need the nodes to follow it, and to report to it.
	receipt := get(others.client(t).Stops.Pause(t.Context(), stopOf(api.ScopeFleet, "")))(t)
	equal(t, "the parties", len(receipt.GetParties()), 2)
	equal(t, "whether the pause is confirmed", receipt.GetConfirmed(), true)
}

func TestANodeLearnsAndKeepsTheServersAddresses(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	n, cable := s.joined(t, "a"), testkit.NewCable(t, s.addr)
	n.boot(t, cable.Addr)
	testkit.Eventually(t, func() error {
		return check(slices.Equal(n.stored.Load().GetServers(), []string{s.addr}), "the node has stored %v", n.stored.Load().GetServers())
	})
	_, err := n.link.Beckon(t.Context(), &wire.BeckonRequest{Servers: []string{cable.Addr}})
	wantCode(t, err, connect.CodeFailedPrecondition, "holds a lease")

	n.stop()
	cable.Cut()
	n.boot(t, cable.Addr)
	n.awaitExtension(t, longLease)
}

func TestANodeIsBeckonedAfterEveryServerHasMoved(t *testing.T) {
	t.Parallel()
	const length = 2 * time.Second
	s := startServer(t, scheduler.Config{Lease: length})
	n := s.joined(t, "a")
	n.boot(t, s.addr)
	s.awaitNode(t, "a", api.NodeReady, "")

	s.stop()
	old := get(net.FileListener(s.socket))(t) // Nobody else may take the port while the node still dials it.
	defer old.Close()
	s.move(t)
	s.run(t)
	n.awaitExtension(t, length)
	testkit.Eventually(t, func() error {
		return check(slices.Equal(n.stored.Load().GetServers(), []string{s.addr}), "the node has stored %v", n.stored.Load().GetServers())
	})
}

func TestACertificateRotatesWithoutAGap(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{NodeCertificateLifetime: 8 * time.Second})
	n := s.joined(t, "a")
	n.boot(t, s.addr)
	session := s.running(t, "a/main", "")
	first := n.awaitRotation(t)

	// A node that cannot store a certificate uses it all the same, and stores a later one.
	n.diskFull.Store(true)
	n.awaitRotation(t)
	n.diskFull.Store(false)
	n.awaitRotation(t)
	awaitExpiry(first)

	// Both directions work, though the certificate that the node first connected with has run out.
	defer s.download(t, session).Close()
	equal(t, "whether the pause is confirmed", get(s.Stops.Pause(t.Context(), stopOf(api.ScopePool, "a/main")))(t).GetConfirmed(), true)
	equal(t, "the calls refused", s.log.find(logLine{Caller: "a", Outcome: connect.CodeUnauthenticated.String()}), nil)

	n.stop()
	n.boot(t, s.addr)
	n.awaitExtension(t, longLease)
}

func TestANodeThatWasAwayPastItsCertificateSaysWhatToDo(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{NodeCertificateLifetime: 4 * time.Second})
	n := s.joined(t, "a")
	awaitExpiry(get(x509.ParseCertificate(n.stored.Load().GetCertificate()))(t))
	n.boot(t, s.addr)
	wantText(t, <-n.ended, "`bulkhead node remove a`")
}

func TestRevokingANodeEndsItsStreams(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	n := s.joined(t, "a")
	unrotated := n.sync
	n.boot(t, s.addr)
	download := s.download(t, s.running(t, "a/main", ""))
	defer download.Close()
	renewal := &wire.RenewCertificateRequest{Csr: get(pki.NewCSR(get(pki.NewKey())(t)))(t)}
	get(unrotated.RenewCertificate(t.Context(), renewal))(t)

	revoke := stopOf(api.ScopeNode, "a")
	revoke.Wait = durationpb.New(0)
	get(s.Stops.Revoke(t.Context(), revoke))(t)
	download.Receive()
	wantCode(t, download.Err(), connect.CodeFailedPrecondition, "its node was revoked")
	wantRefusal(t, <-n.ended, api.RefusalNodeRevoked)
	wantRefusal(t, failure(unrotated.RenewCertificate(t.Context(), renewal)), api.RefusalNodeRevoked)
}

// AttachProcess says one word to each stream, as if the process were slow, and exits after the second.
func (n *linkedNode) AttachProcess(ctx context.Context, request *pb.AttachProcessRequest, stream *connect.ServerStream[pb.ProcessEvent]) error {
	wordAt := map[uint64]string{0: "one", 3: " two"}
	output := &pb.Output{Offset: request.GetOffset(), Data: []byte(wordAt[request.GetOffset()])}
	err := stream.Send(&pb.ProcessEvent{Event: &pb.ProcessEvent_Output{Output: output}})
	if request.GetOffset() == 0 {
		<-ctx.Done()
	}
	return errors.Join(err, ctx.Err(), stream.Send(&pb.ProcessEvent{Event: &pb.ProcessEvent_ExitCode{ExitCode: 7}}))
}

func TestAnAttachedClientCarriesOnWhenItsServerHangs(t *testing.T) {
	t.Parallel()
	all := startServers(t, 3, scheduler.Config{})
	leader := all.leader(t)
	leader.joined(t, "a").boot(t, all.addrs()...)
	session := leader.running(t, "a/main", "")
	cable, spare := testkit.NewCable(t, leader.addr), testkit.NewCable(t, all.without(leader)[0].addr)
	heal := spare.Hang()
	loseLeader := sync.OnceFunc(func() {
		cable.Hang()
		leader.stop()
		heal()
	})

	var output bytes.Buffer
	code := get(leader.client(t, leader.token, cable.Addr, spare.Addr).Attach(t.Context(), session, "p-1", api.AttachOptions{
		Stdout: &output, OnEvent: func(*pb.ProcessEvent) error { loseLeader(); return nil },
	}))(t)
	equal(t, "the output", output.String(), "one two")
	equal(t, "the exit code", code, 7)
}
