package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
)

const (
	// drainTimeout is how long a server that is stopping waits for calls other than streams.
	drainTimeout = 2 * time.Second
	// linger is how long their last answers then have to leave.
	linger = time.Second
)

var errStopping = errors.New("this server is stopping")

// calls lets a server stop without leaving a write in doubt.
type calls struct {
	mu       sync.RWMutex
	refusing bool
	brief    sync.WaitGroup

	open  context.Context
	close context.CancelCauseFunc
}

func newCalls() *calls {
	c := &calls{}
	c.open, c.close = context.WithCancelCause(context.Background())
	return c
}

func (c *calls) run(request *http.Request, serve func(*http.Request) error) error {
	c.mu.RLock()
	refusing := c.refusing
	if !refusing && !isStream(request.URL.Path) {
		growStack(0)
		c.brief.Add(1)
		defer c.brief.Done()
	}
	c.mu.RUnlock()
	if refusing {
		return raftstore.NoLeader(errStopping.Error())
	}
	return serve(within(c.open, request))
}

// growStack gives a call the stack that it will need, while there are few frames to copy.
//
//go:noinline
func growStack(i int) byte {
	var frame [10 << 10]byte
	return frame[i]
}

func (r *router) drain() {
	c := r.calls
	c.mu.Lock()
	c.refusing = true
	c.mu.Unlock()
	timeout := time.AfterFunc(drainTimeout, func() { c.close(errStopping) })
	defer timeout.Stop()
	go func() {
		c.brief.Wait()
		c.close(errStopping)
	}()
	<-c.open.Done()
}

func isStream(procedure string) bool { return streams()[procedure] }

var streams = sync.OnceValue(func() map[string]bool {
	procedures := map[string]bool{}
	for file := range protoregistry.GlobalFiles.RangeFiles {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				method := service.Methods().Get(j)
				procedures[fmt.Sprintf("/%s/%s", service.FullName(), method.Name())] = method.IsStreamingClient() || method.IsStreamingServer()
			}
		}
	}
	return procedures
})

type lifetimesKey struct{}

// within notes that a call is to end with lifetime. That takes effect in interruptible, and not
// here, or Connect would tell a caller whose request it was still reading that it had cancelled.
func within(lifetime context.Context, request *http.Request) *http.Request {
	ctx := request.Context()
	return request.WithContext(context.WithValue(ctx, lifetimesKey{}, append(slices.Clip(lifetimesOf(ctx)), lifetime)))
}

func lifetimesOf(ctx context.Context) []context.Context {
	lifetimes, _ := ctx.Value(lifetimesKey{}).([]context.Context)
	return lifetimes
}

// interruptible runs a call until one of its lifetimes ends, and then tells the caller to try again.
func interruptible(caller context.Context, call func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(caller)
	defer cancel(nil)
	for _, lifetime := range lifetimesOf(ctx) {
		if lifetime.Err() != nil {
			return raftstore.NoLeader(context.Cause(lifetime).Error())
		}
		stop := context.AfterFunc(lifetime, func() { cancel(context.Cause(lifetime)) })
		defer stop()
	}
	err := call(ctx)
	if code := connect.CodeOf(err); err != nil && ctx.Err() != nil && caller.Err() == nil && (code == connect.CodeCanceled || code == connect.CodeUnknown) {
		return cutShort(context.Cause(ctx))
	}
	return err
}

func cutShort(cause error) error {
	return transport.Errorf(connect.CodeUnavailable, "the call was cut short (%s), and may or may not have taken effect; try again", cause.Error())
}

// Interruptions returns the interceptor that every handler behind a Cluster needs, for its calls to
// end with their term and with this server.
func Interruptions() connect.Interceptor { return interruptions{} }

type interruptions struct{}

func (interruptions) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (response connect.AnyResponse, err error) {
		err = interruptible(ctx, func(ctx context.Context) (err error) {
			response, err = next(ctx, request)
			return err
		})
		return response, err
	}
}

func (interruptions) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, conn connect.StreamingHandlerConn) error {
		return interruptible(ctx, func(ctx context.Context) error { return next(ctx, conn) })
	}
}

func (interruptions) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}
