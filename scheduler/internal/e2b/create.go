package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

const (
	// defaultTemplate is what the SDKs ask for when they are given none.
	defaultTemplate = "base"
	defaultTimeout  = 5 * time.Minute
	// discardTimeout bounds the stop of a sandbox that nobody will get to use.
	discardTimeout = 20 * time.Second
)

// idle is a sandbox's own command, since a session ends with that. It waits for input that never comes,
// where a sleep would be ended by someone's `pkill sleep`.
var idle = []string{"/bin/sh", "-c", "read _"}

// size is what a caller may ask for, if it is the size that it would get anyway.
type size struct {
	CPUCount uint32 `json:"cpuCount"`
	MemoryMB uint32 `json:"memoryMB"`
}

func (s size) check(vcpus, memoryMiB uint32) error {
	if has := (size{vcpus, memoryMiB}); (size{cmp.Or(s.CPUCount, vcpus), cmp.Or(s.MemoryMB, memoryMiB)}) != has {
		return cannotHonour("another cpuCount or memoryMB", fmt.Sprintf("the size is the pool's, which is %d vCPUs and %d MiB", vcpus, memoryMiB))
	}
	return nil
}

type createRequest struct {
	TemplateID string            `json:"templateID"`
	Timeout    *uint32           `json:"timeout"`
	Metadata   map[string]string `json:"metadata"`
	EnvVars    map[string]string `json:"envVars"`
	size
	AllowInternetAccess *bool `json:"allow_internet_access"`

	// The rest are taken only where they ask for nothing.
	Secure     *bool `json:"secure"`
	AutoPause  bool  `json:"autoPause"`
	AutoResume struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	AutoPauseMemory        *bool                      `json:"autoPauseMemory"`
	PausedRetentionSeconds *uint64                    `json:"pausedRetentionSeconds"`
	Network                map[string]json.RawMessage `json:"network"`
	MCP                    map[string]json.RawMessage `json:"mcp"`
	IAM                    map[string]json.RawMessage `json:"iam"`
	VolumeMounts           []json.RawMessage          `json:"volumeMounts"`
}

// is reports whether an option was given, and with this value.
func is(option *bool, value bool) bool { return option != nil && *option == value }

func (c *createRequest) checkOptions() error {
	switch {
	case is(c.AllowInternetAccess, true):
		return cannotHonour("allow_internet_access", networkIsThePools)
	case len(c.Network) > 0:
		return cannotHonour("network", networkIsThePools)
	case is(c.Secure, false):
		return cannotHonour("turning secure off", "every call into a sandbox needs its access token")
	case c.AutoPause || c.AutoResume.Enabled || is(c.AutoPauseMemory, false):
		return cannotHonour("pausing at the timeout", "pause the sandbox yourself, or give its pool park_after")
	case c.PausedRetentionSeconds != nil:
		return cannotHonour("a retention for paused sandboxes", "one stays until it is killed")
	case c.MCP != nil:
		return cannotHonour("mcp", "put the servers in the pool's image")
	case len(c.IAM) > 0:
		return cannotHonour("iam", "gateways add a session's identity to its requests, as its destinations say")
	case len(c.VolumeMounts) > 0:
		return cannotHonour("volumes", "write the files into the sandbox")
	}
	return nil
}

func (c *createRequest) spec(pool *pb.Pool, name string) (*pb.SessionSpec, error) {
	memoryMiB, err := fleet.ParseSize(pool.GetMemory())
	if err := cmp.Or(err, c.check(pool.GetVcpus(), uint32(memoryMiB))); err != nil {
		return nil, err
	}
	if is(c.AllowInternetAccess, false) && len(pool.GetTools()) > 0 {
		return nil, cannotHonour("turning allow_internet_access off in a pool that has tools", networkIsThePools)
	}
	timeout := durationpb.New(min(defaultTimeout, pool.GetTtl().AsDuration()))
	if c.Timeout != nil {
		timeout = seconds(*c.Timeout)
	}
	return &pb.SessionSpec{Pool: name, Entrypoint: []string{""}, Command: idle, Stdin: true, Env: c.EnvVars, Labels: c.Metadata, Timeout: timeout}, nil
}

func seconds(count uint32) *durationpb.Duration { return &durationpb.Duration{Seconds: int64(count)} }

// poolOf takes a pool's name with or without its tenant. The default template also stands for a harness's only pool.
func (h harness) poolOf(template string) (string, error) {
	pools := h.GetPools()
	for _, name := range []string{template, h.GetTenant() + "/" + template} {
		if slices.Contains(pools, name) {
			return name, nil
		}
	}
	if template == defaultTemplate && len(pools) == 1 {
		return pools[0], nil
	}
	return "", notFound("there is no template %.128q for this key; a template is one of its pools: %s", template, strings.Join(pools, ", "))
}

func (e *endpoint) create(w http.ResponseWriter, r *http.Request, caller harness) error {
	ctx, key := r.Context(), r.Header.Get("Idempotency-Key")
	var request createRequest
	if err := readBody(w, r, &request); err != nil {
		return err
	}
	spec, err := e.specFor(ctx, caller, &request)
	if err != nil {
		return err
	}
	// A client that hangs up just now must not leave a session that nobody knows of.
	created, err := e.fleet.Sessions.CreateSessions(context.WithoutCancel(ctx), &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{spec}, IdempotencyKey: key})
	if err != nil {
		return err
	}
	id := created.GetSessions()[0].GetId()
	session, err := e.awaitStart(ctx, id)
	if err != nil {
		// A client that has hung up may come back with its key.
		if key == "" || ctx.Err() == nil {
			e.discard(ctx, id)
		}
		return err
	}
	reply(w, http.StatusCreated, e.opened(session, caller))
	return nil
}

func (e *endpoint) specFor(ctx context.Context, caller harness, request *createRequest) (*pb.SessionSpec, error) {
	name, err := caller.poolOf(request.TemplateID)
	if err := cmp.Or(request.checkOptions(), err); err != nil {
		return nil, err
	}
	declared, err := e.fleet.Fleet.GetFleet(ctx, &pb.GetFleetRequest{})
	if err != nil {
		return nil, err
	}
	for _, pool := range declared.GetPools() {
		if pool.GetTenant()+"/"+pool.GetName() == name {
			return request.spec(pool, name)
		}
	}
	return nil, notFound("pool %s has been deleted; use another template", name)
}

var errNoRoom = errors.New("no node has taken the session")

// awaitStart gives a session that has a node as long as it needs, since that may have an image to pull.
func (e *endpoint) awaitStart(ctx context.Context, id string) (*pb.Session, error) {
	watching, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	noRoom := time.AfterFunc(e.roomPatience, func() { cancel(errNoRoom) })
	defer noRoom.Stop()
	var session *pb.Session
	for update, err := range e.fleet.Watch(watching, &pb.SessionFilter{Ids: []string{id}}) {
		if errors.Is(err, errNoRoom) {
			return nil, e.explainWait(ctx, id)
		} else if err != nil {
			return nil, err
		}
		for _, session = range update.GetSessions() {
			switch {
			case isSandbox(session):
				return session, nil
			case session.GetState() == api.SessionPaused:
				return nil, refuseHeld("start", id, session.GetHolds())
			case session.GetState() == api.SessionStarting:
				noRoom.Stop()
			case session.GetState() != api.SessionPending:
				return nil, transport.Errorf(connect.CodeFailedPrecondition, "cannot start sandbox %s: %s", id, fate(session))
			}
		}
		if session == nil && update.GetCaughtUp() {
			break
		}
	}
	return nil, transport.Errorf(connect.CodeFailedPrecondition, "sandbox %s, which this idempotency key made, ended long ago; use a new key", id)
}

func (e *endpoint) explainWait(ctx context.Context, id string) error {
	why, err := e.fleet.Sessions.ExplainSession(ctx, &pb.ExplainSessionRequest{Id: id})
	if err != nil {
		return err
	}
	return transport.Errorf(connect.CodeUnavailable, "no node took the sandbox within %s: %s", e.roomPatience, why.GetSummary())
}

// discard may fail. The session's timeout then ends it.
func (e *endpoint) discard(ctx context.Context, id string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), discardTimeout)
	defer cancel()
	_ = e.stop(ctx, id)
}
