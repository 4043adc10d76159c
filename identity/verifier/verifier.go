// Package verifier lets a destination accept Bulkhead sessions, and see their revocation.
//
// A [Verifier] follows the fleet's list of the sessions that may reach one destination. It refuses any
// other, cuts what a session has open when it leaves the list, and does both to everyone once it has
// been out of touch with the fleet for too long. Use [Verifier.Middleware] for JWT-SVIDs, and with it
// [Verifier.Listener] and [Verifier.TLSConfig] for X.509-SVIDs.
package verifier

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
)

const (
	defaultMaxStale = 10 * time.Second
	// silenceLimit gives up on a stream that has missed its heartbeats, so that another server is tried.
	silenceLimit = 2500 * time.Millisecond
	// streamLife keeps the drift between the server's clock and this one small.
	streamLife = 5 * time.Minute
	retryPause = 100 * time.Millisecond
	// newcomerWait lets word of a session that has just started or resumed catch up with its first request.
	newcomerWait = time.Second
)

var (
	errRevoked = errors.New("the session is held, has ended, or is not granted this destination")
	errStale   = errors.New("this destination is out of touch with the fleet, and cannot tell which sessions are revoked")
)

// Config describes a destination.
type Config struct {
	// Fleet is an api.Client's Identity, with a token of the role "verifier".
	Fleet bulkheadv1connect.IdentityServiceClient
	// Destination is "tenant/name".
	Destination string
	// MaxStale is the longest that a revocation can go unseen: ten seconds if zero. Below five, a
	// change of the fleet's leader may refuse everyone for a moment.
	MaxStale time.Duration
	// OnError, if set, is told each time that the fleet could not be followed.
	OnError func(error)
}

// Verifier is safe for concurrent use.
type Verifier struct {
	config       Config
	tenant, name string
	stop         func()

	mu       sync.Mutex
	bundle   *spiffebundle.Bundle
	origin   string
	accepted map[string]bool
	// current is when what it knows was last known to be so.
	current time.Time
	lapse   *time.Timer
	// changed is closed and replaced with each message.
	changed chan struct{}
	// open has what each session has open, with the way to cut it.
	open map[string]map[*func()]bool
	// peers counts, by leaf certificate, the open connections that it was verified on.
	peers map[string]*peer
}

// New returns once it knows who is accepted, or with the reason that it cannot before ctx ends.
// It goes on following the fleet until Close.
func New(ctx context.Context, config Config) (*Verifier, error) {
	tenant, name, ok := strings.Cut(config.Destination, "/")
	if !ok || config.Fleet == nil || config.MaxStale < 0 {
		return nil, errors.New(`a verifier needs the fleet's client, and a destination as "tenant/name"`)
	}
	config.MaxStale = cmp.Or(config.MaxStale, defaultMaxStale)
	v := &Verifier{config: config, tenant: tenant, name: name, changed: make(chan struct{}), open: map[string]map[*func()]bool{}, peers: map[string]*peer{}}
	v.lapse = time.AfterFunc(config.MaxStale, v.cutUnaccepted)

	following, cancel := context.WithCancel(context.WithoutCancel(ctx))
	ready, failures := v.changed, make(chan error, 1)
	var follower sync.WaitGroup
	follower.Go(func() { v.keepFollowing(following, failures) })
	v.stop = func() {
		cancel()
		follower.Wait()
	}
	var err error
	for waiting := true; waiting; {
		select {
		case <-ready:
			return v, nil
		case err = <-failures:
			waiting = connect.CodeOf(err) == connect.CodeUnavailable || connect.CodeOf(err) == connect.CodeDeadlineExceeded
		case <-ctx.Done():
			err, waiting = cmp.Or(err, ctx.Err()), false
		}
	}
	v.Close()
	return nil, fmt.Errorf("cannot follow the sessions of %s: %w", config.Destination, err)
}

// Close cuts all that is open, and refuses everyone from then on.
func (v *Verifier) Close() {
	v.stop()
	v.lapse.Stop()
	v.mu.Lock()
	v.current = time.Time{}
	v.mu.Unlock()
	v.cutUnaccepted()
}

func (v *Verifier) keepFollowing(ctx context.Context, failures chan<- error) {
	for {
		err := v.follow(ctx)
		if ctx.Err() != nil {
			return
		}
		if err == nil {
			continue
		}
		if v.config.OnError != nil {
			v.config.OnError(err)
		}
		select {
		case failures <- err:
		default:
		}
		pause := retryPause
		if connect.CodeOf(err) != connect.CodeUnavailable {
			pause *= 10
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

// follow reads one stream, and returns nil when that has grown old.
func (v *Verifier) follow(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	// The fleet's client takes a deadline that has passed as its cue to try another server.
	silence := time.AfterFunc(silenceLimit, func() { cancel(context.DeadlineExceeded) })
	defer silence.Stop()
	asked := time.Now()
	stream, err := v.config.Fleet.WatchRevocations(ctx, &pb.WatchRevocationsRequest{Destination: v.config.Destination})
	if err == nil {
		defer stream.Close()
		// Until this stream has sent all of its list, the last one's stands.
		for accepted := map[string]bool{}; err == nil && stream.Receive(); {
			silence.Reset(silenceLimit)
			if err = v.apply(stream.Msg(), accepted, asked); time.Since(asked) > streamLife {
				return err
			}
		}
		err = cmp.Or(err, stream.Err(), errors.New("the stream has ended"))
	}
	if errors.Is(context.Cause(ctx), context.DeadlineExceeded) {
		return connect.NewError(connect.CodeUnavailable, errors.New("the server has fallen silent"))
	}
	return err
}

func (v *Verifier) apply(news *pb.WatchRevocationsResponse, accepted map[string]bool, asked time.Time) error {
	defer v.cutUnaccepted()
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, id := range news.GetRevoked() {
		delete(accepted, id)
	}
	for _, id := range news.GetAccepted() {
		accepted[id] = true
	}
	if published := news.GetBundle(); published != nil {
		domain, err := spiffeid.TrustDomainFromString(published.GetTrustDomain())
		if err != nil {
			return err
		}
		bundle, err := spiffebundle.Parse(domain, []byte(published.GetSpiffeBundle()))
		if err != nil {
			return err
		}
		v.bundle, v.origin = bundle, news.GetOrigin()
	}
	if news.GetCurrentAt() != nil {
		// Counted from the request, so that a message which was held up on its way vouches for no longer.
		v.accepted, v.current = accepted, asked.Add(min(news.GetCurrentAt().AsDuration(), time.Since(asked)))
		v.lapse.Reset(time.Until(v.current.Add(v.config.MaxStale)))
		close(v.changed)
		v.changed = make(chan struct{})
	}
	return nil
}

func (v *Verifier) standing(session string) error {
	switch {
	case time.Since(v.current) >= v.config.MaxStale:
		return errStale
	case !v.accepted[session]:
		return errRevoked
	}
	return nil
}

// cutUnaccepted cuts under the lock, so that nothing is cut after it has been released.
func (v *Verifier) cutUnaccepted() {
	v.mu.Lock()
	defer v.mu.Unlock()
	for session, open := range v.open {
		if v.standing(session) != nil {
			for cut := range open {
				(*cut)()
			}
			delete(v.open, session)
		}
	}
}

// admit lets a session in, and calls cut, which must not block, if it is revoked before release.
func (v *Verifier) admit(ctx context.Context, session string, cut func()) (release func(), err error) {
	ctx, cancel := context.WithTimeout(ctx, newcomerWait)
	defer cancel()
	v.mu.Lock()
	defer v.mu.Unlock()
	for err = v.standing(session); errors.Is(err, errRevoked) && ctx.Err() == nil; err = v.standing(session) {
		changed := v.changed
		v.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		v.mu.Lock()
	}
	if err != nil {
		return nil, err
	}
	if v.open[session] == nil {
		v.open[session] = map[*func()]bool{}
	}
	v.open[session][&cut] = true
	return func() {
		v.mu.Lock()
		defer v.mu.Unlock()
		if delete(v.open[session], &cut); len(v.open[session]) == 0 {
			delete(v.open, session)
		}
	}, nil
}

func (v *Verifier) trust() (bundle *spiffebundle.Bundle, origin string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.bundle, v.origin
}
