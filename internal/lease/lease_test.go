package lease_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
)

// script is both ends of a lease.Run: the test plays the server, and watches the holder.
type script struct {
	wireconnect.UnimplementedSyncServiceHandler
	t        *testing.T
	streams  chan *call[*wire.FollowResponse]
	renewals chan *call[*wire.RenewResponse]
	// acts has a *wire.FollowResponse for each Apply and a time.Duration for each Extend.
	acts chan any
	// faults has the errors that the next calls of Extend return.
	faults chan error
	ended  chan error
	learnt chan []string
}

// call is one request that the server has yet to finish.
type call[T any] struct {
	problem string
	seen    *wire.Position
	reply   chan T
	fail    chan error
	over    <-chan struct{}
}

func accept[T any](ctx context.Context, calls chan *call[T], problem string, seen *wire.Position) *call[T] {
	c := &call[T]{problem, seen, make(chan T, 4), make(chan error, 1), ctx.Done()}
	calls <- c
	return c
}

func (s *script) Follow(ctx context.Context, request *wire.FollowRequest, stream *connect.ServerStream[wire.FollowResponse]) (err error) {
	for c := accept(ctx, s.streams, "", request.GetSeen()); err == nil; {
		select {
		case update := <-c.reply:
			err = stream.Send(update)
		case err = <-c.fail:
		case <-c.over:
			err = ctx.Err()
		}
	}
	return err
}

func (s *script) Renew(ctx context.Context, request *wire.RenewRequest) (*wire.RenewResponse, error) {
	c := accept(ctx, s.renewals, request.GetProblem(), nil)
	select {
	case grant := <-c.reply:
		return grant, nil
	case err := <-c.fail:
		return nil, err
	case <-c.over:
		return nil, ctx.Err()
	}
}

func (s *script) Apply(update *wire.FollowResponse) { s.acts <- update }

func (s *script) Extend(_ context.Context, until time.Duration) error {
	s.acts <- until
	select {
	case err := <-s.faults:
		return err
	default:
		return nil
	}
}

func start(t *testing.T, seen *wire.Position) *script {
	t.Parallel()
	const room = 64
	s := &script{
		t: t, streams: make(chan *call[*wire.FollowResponse], room), renewals: make(chan *call[*wire.RenewResponse], room),
		acts: make(chan any, room), faults: make(chan error, room), ended: make(chan error, 1), learnt: make(chan []string, room),
	}
	mux := http.NewServeMux()
	mux.Handle(wireconnect.NewSyncServiceHandler(s))
	server := httptest.NewUnstartedServer(mux)
	server.EnableHTTP2 = true
	server.StartTLS()
	t.Cleanup(server.Close)
	config := lease.Config{Servers: wireconnect.NewSyncServiceClient(server.Client(), server.URL), Holder: s, Seen: seen}
	config.Learn = func(grant *wire.RenewResponse) { s.learnt <- grant.GetServers() }
	go func() { s.ended <- lease.Run(t.Context(), config) }()
	return s
}

func at(epoch, index uint64) *wire.Position { return &wire.Position{Epoch: epoch, Index: index} }

func snapshot(position *wire.Position) *wire.FollowResponse {
	return &wire.FollowResponse{Position: position, Snapshot: true}
}

func grant(length time.Duration, position *wire.Position) *wire.RenewResponse {
	return &wire.RenewResponse{Lease: durationpb.New(length), Position: position}
}

func (s *script) wantApply(position *wire.Position) {
	s.t.Helper()
	act := <-s.acts
	if update, ok := act.(*wire.FollowResponse); !ok || update.GetPosition().Compare(position) != 0 {
		s.t.Fatalf("the holder got %v, want the state at %v", act, position)
	}
}

func (s *script) wantExtend() time.Duration {
	s.t.Helper()
	act := <-s.acts
	until, ok := act.(time.Duration)
	if !ok {
		s.t.Fatalf("the holder got %v, want an extension", act)
	}
	return until
}

func TestNoExtensionBeforeTheNamedPositionIsApplied(t *testing.T) {
	// What an earlier life saw is far enough, but this one has not applied it.
	s := start(t, at(1, 5))
	first := <-s.streams
	(<-s.renewals).reply <- grant(time.Hour, at(1, 5))
	// The client asks again only once it has given up on the grant, and on the stream.
	<-first.over
	(<-s.renewals).reply <- grant(time.Hour, at(1, 7))
	stream := <-s.streams
	for _, update := range []*wire.FollowResponse{snapshot(at(1, 6)), {Position: at(1, 7)}} {
		if len(s.acts) > 0 {
			t.Fatalf("the holder got %v before the state at %v", <-s.acts, update.GetPosition())
		}
		stream.reply <- update
		s.wantApply(update.GetPosition())
	}
	s.wantExtend()
}

func TestALeaseCountsFromWhenItWasAskedFor(t *testing.T) {
	began := host.Uptime()
	s := start(t, nil)
	renewal := <-s.renewals
	received := host.Uptime()
	(<-s.streams).reply <- snapshot(at(1, 1))
	s.wantApply(at(1, 1))
	renewal.reply <- grant(time.Hour, at(1, 1))
	if from := s.wantExtend() - time.Hour; from < began || from > received {
		t.Errorf("the lease counts from %s, but the request was sent between %s and %s", from, began, received)
	}
}

func TestAnUnusableGrantExtendsNothing(t *testing.T) {
	s := start(t, nil)
	(<-s.streams).reply <- snapshot(at(1, 1))
	s.wantApply(at(1, 1))
	(<-s.renewals).reply <- grant(0, at(1, 1))
	(<-s.renewals).reply <- grant(time.Hour, nil)
	(<-s.renewals).fail <- connect.NewError(connect.CodeUnavailable, errors.New("no quorum"))
	if <-s.renewals; len(s.acts) > 0 {
		t.Errorf("the holder got %v", <-s.acts)
	}
}

func TestAStreamNeedsNoSnapshotOnlyIfItGoesOnFromTheLastMark(t *testing.T) {
	s := start(t, nil)
	marked := func(index uint64, mark string) *wire.FollowResponse {
		return &wire.FollowResponse{Position: at(1, index), Mark: []byte(mark)}
	}
	stream := <-s.streams
	stream.reply <- snapshot(at(1, 1))
	stream.reply <- marked(2, "a")
	s.wantApply(at(1, 1))
	s.wantApply(at(1, 2))
	stream.fail <- errors.New("the leader was lost")
	(<-s.streams).reply <- marked(3, "b")
	(<-s.streams).reply <- marked(4, "a")
	s.wantApply(at(1, 4))
}

func TestOlderStateIsIgnored(t *testing.T) {
	s := start(t, at(2, 10))
	for _, stale := range []*wire.FollowResponse{snapshot(at(2, 9)), snapshot(at(1, 99)), {Position: at(2, 11)}} {
		stream := <-s.streams
		stream.reply <- stale
		stream.reply <- &wire.FollowResponse{Position: at(2, 12)}
		<-stream.over
	}
	stream := <-s.streams
	stream.reply <- snapshot(at(2, 10))
	stream.reply <- &wire.FollowResponse{Position: at(2, 20)}
	stream.reply <- &wire.FollowResponse{Position: at(2, 19)}
	(<-s.streams).reply <- snapshot(at(3, 1))
	for _, position := range []*wire.Position{at(2, 10), at(2, 20), at(3, 1)} {
		s.wantApply(position)
	}
}

func TestTheServersHearOfAProblemWithoutWaitingAPeriod(t *testing.T) {
	for name, fault := range map[string]error{"fit": nil, "unfit": errors.New("it has no watchdog")} {
		t.Run(name, func(t *testing.T) {
			s := start(t, nil)
			s.faults <- fault
			(<-s.streams).reply <- snapshot(at(1, 1))
			first := <-s.renewals
			if first.problem == "" {
				t.Error("the holder asked for work before it had taken up a lease")
			}
			first.reply <- grant(100*time.Hour, at(1, 1))
			if got := (<-s.renewals).problem; fault == nil && got != "" || fault != nil && got != fault.Error() {
				t.Errorf("the problem is %q, want %v", got, fault)
			}
		})
	}
}

func TestRevocationEndsRun(t *testing.T) {
	revoked := func() error {
		return transport.Refuse(connect.CodePermissionDenied, &pb.Refusal{Reason: api.RefusalNodeRevoked}, "revoked")
	}
	for name, refuse := range map[string]func(*script, error){
		"following": func(s *script, err error) { (<-s.streams).fail <- err },
		"renewing":  func(s *script, err error) { (<-s.renewals).fail <- err },
	} {
		t.Run(name, func(t *testing.T) {
			s := start(t, nil)
			refuse(s, transport.Errorf(connect.CodePermissionDenied, "any other refusal is tried again"))
			refuse(s, revoked())
			if err := <-s.ended; !lease.Revoked(err) {
				t.Errorf("Run returned %v", err)
			}
		})
	}
}

func TestAStuckStreamIsReplacedWhileRenewalsWork(t *testing.T) {
	s := start(t, nil)
	stuck := <-s.streams
	stuck.reply <- snapshot(at(1, 1))
	s.wantApply(at(1, 1))
	go s.keepGranting(grant(time.Second, at(1, 2)))
	stream := <-s.streams
	if stream.seen.Compare(at(1, 1)) != 0 {
		t.Errorf("the new stream says that the holder has seen %v", stream.seen)
	}
	stream.reply <- snapshot(at(1, 2))
	s.wantApply(at(1, 2))
	s.wantExtend()
}

func (s *script) keepGranting(grant *wire.RenewResponse) {
	for {
		select {
		case renewal := <-s.renewals:
			renewal.reply <- grant
		case <-s.t.Context().Done():
			return
		}
	}
}

func TestAFormerLeadersStreamIsReplacedAndDelaysNoLease(t *testing.T) {
	s := start(t, nil)
	stale := <-s.streams
	stale.reply <- &wire.FollowResponse{Position: at(1, 1), Snapshot: true, Term: 7}
	s.wantApply(at(1, 1))
	renewed := grant(time.Hour, at(1, 1))
	renewed.Term, renewed.Servers = 8, []string{"b.test:7420"}
	go s.keepGranting(renewed)
	s.wantExtend()
	<-stale.over
	<-s.streams
	if got := <-s.learnt; len(got) != 1 || got[0] != "b.test:7420" {
		t.Errorf("the holder learnt of %q", got)
	}
}

func TestAGrantFromAnEarlierEpochExtendsNothing(t *testing.T) {
	s := start(t, nil)
	(<-s.streams).reply <- snapshot(at(2, 9))
	s.wantApply(at(2, 9))
	(<-s.renewals).reply <- grant(time.Hour, at(1, 1))
	if <-s.renewals; len(s.acts) > 0 {
		t.Errorf("the holder got %v", <-s.acts)
	}
}

func TestALeaderThatIsOnlySlowIsWaitedFor(t *testing.T) {
	s := start(t, nil)
	(<-s.streams).reply <- snapshot(at(1, 1))
	s.wantApply(at(1, 1))
	// Longer than a first attempt is given.
	const slowness = 1500 * time.Millisecond
	for answered := false; !answered; {
		renewal := <-s.renewals
		select {
		case <-time.After(slowness):
			renewal.reply <- grant(time.Hour, at(1, 1))
			answered = true
		case <-renewal.over:
		}
	}
	go s.keepGranting(grant(time.Hour, at(1, 1)))
	s.wantExtend()
}
