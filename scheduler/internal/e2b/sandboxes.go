package e2b

import (
	"cmp"
	"context"
	"net/http"
	"path"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

const (
	// envdVersion tells the SDKs which requests they may send. It is high enough for all that they
	// know, so that a refusal has our reason and not advice to rebuild a template.
	envdVersion = "0.6.4"
	// domain resolves nowhere. Without one, an SDK that lacks E2B_SANDBOX_URL would send its commands and token to E2B.
	domain = "bulkhead.invalid"

	stateRunning = "running"
	statePaused  = "paused"
)

// sandbox is a session as the SDKs read it.
type sandbox struct {
	SandboxID   string            `json:"sandboxID"`
	TemplateID  string            `json:"templateID"`
	Alias       string            `json:"alias"`
	ClientID    string            `json:"clientID"`
	Domain      string            `json:"domain"`
	EnvdVersion string            `json:"envdVersion"`
	AccessToken string            `json:"envdAccessToken,omitzero"`
	State       string            `json:"state"`
	StartedAt   time.Time         `json:"startedAt"`
	EndAt       time.Time         `json:"endAt"`
	Metadata    map[string]string `json:"metadata,omitempty"`
	DiskSizeMB  uint32            `json:"diskSizeMB"`
	size
	// These must be there, and are always null: a paused sandbox stays until it is killed.
	PausedRetentionSeconds *int       `json:"pausedRetentionSeconds"`
	ExpiresAt              *time.Time `json:"expiresAt"`
}

// describe dates a sandbox by its creation, which is the order of lists. A paused one ends, for now, when it was paused.
func describe(session *pb.Session) sandbox {
	described := sandbox{
		SandboxID: session.GetId(), TemplateID: session.GetPool(), Alias: path.Base(session.GetPool()), ClientID: "bulkhead",
		Domain: domain, EnvdVersion: envdVersion, State: stateRunning,
		StartedAt: session.GetCreatedAt().AsTime(), EndAt: session.GetExpiresAt().AsTime(), Metadata: session.GetLabels(),
		size: size{session.GetVcpus(), session.GetMemoryMib()}, DiskSizeMB: session.GetDiskMib(),
	}
	if holds := session.GetHolds(); len(holds) > 0 {
		described.State, described.EndAt = statePaused, holds[0].GetCreatedAt().AsTime()
	}
	return described
}

// opened describes a sandbox to a caller who is about to use it.
func (e *endpoint) opened(session *pb.Session, caller harness) sandbox {
	described := describe(session)
	described.AccessToken = e.accessToken(caller.key, session.GetId())
	return described
}

func isOver(session *pb.Session) bool {
	return api.Ended(session.GetState()) || session.GetState() == api.SessionStopping
}

// isSandbox reports whether a session has started and is not over. The SDKs know no other states.
func isSandbox(session *pb.Session) bool { return session.GetStartedAt() != nil && !isOver(session) }

func fate(session *pb.Session) string {
	if session.GetReason() == "" {
		return "its state is " + session.GetState()
	}
	return "its state is " + session.GetState() + " (" + session.GetReason() + ")"
}

func (e *endpoint) find(ctx context.Context, id string) (*pb.Session, error) {
	session, err := e.fleet.Sessions.GetSession(ctx, &pb.GetSessionRequest{Id: id})
	if err == nil && !isSandbox(session) {
		return nil, transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalNotRunning}, "session %s does not run: %s", id, fate(session))
	}
	return session, err
}

func (e *endpoint) get(w http.ResponseWriter, r *http.Request, _ harness) error {
	session, err := e.find(r.Context(), r.PathValue("id"))
	if err == nil {
		reply(w, http.StatusOK, describe(session))
	}
	return err
}

func (e *endpoint) health(w http.ResponseWriter, r *http.Request) error {
	session, err := e.find(r.Context(), visitOf(r.Context()).sandbox)
	if err == nil && session.GetState() == api.SessionPaused {
		err = gone(session.GetId(), fate(session))
	}
	return noContent(w, err)
}

// noContent answers a call that has succeeded and has nothing to say.
func noContent(w http.ResponseWriter, err error) error {
	if err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}

func (e *endpoint) kill(w http.ResponseWriter, r *http.Request, _ harness) error {
	session, err := e.fleet.Sessions.GetSession(r.Context(), &pb.GetSessionRequest{Id: r.PathValue("id")})
	if err != nil {
		return err
	}
	if isOver(session) {
		return notFound("session %s does not run: %s", session.GetId(), fate(session))
	}
	return noContent(w, e.stop(r.Context(), session.GetId()))
}

func (e *endpoint) stop(ctx context.Context, id string) error {
	_, err := e.fleet.Sessions.StopSession(ctx, &pb.StopSessionRequest{Id: id, Grace: durationpb.New(0)})
	return err
}

func (e *endpoint) setTimeout(w http.ResponseWriter, r *http.Request, _ harness) error {
	var request struct {
		Timeout uint32 `json:"timeout"`
	}
	if err := readBody(w, r, &request); err != nil {
		return err
	}
	_, err := e.fleet.Sessions.SetSessionTimeout(r.Context(), &pb.SetSessionTimeoutRequest{Id: r.PathValue("id"), Timeout: seconds(request.Timeout)})
	return noContent(w, err)
}

// isOwnPause reports whether a hold is one that pause places, and so one that connect may lift.
func isOwnPause(hold *pb.Hold) bool {
	return hold.GetKind() == api.HoldHarness && hold.GetScope().GetKind() == api.ScopeSession
}

const memoryStays = "a paused sandbox is a frozen VM, which keeps its memory"

// pause adds the harness's own hold even under another's, so that the sandbox stays paused when that is lifted.
func (e *endpoint) pause(w http.ResponseWriter, r *http.Request, _ harness) error {
	var request struct {
		Memory              *bool `json:"memory"`
		RequireHealthyGuest bool  `json:"requireHealthyGuest"`
	}
	switch err := readBody(w, r, &request); {
	case err != nil:
		return err
	case is(request.Memory, false):
		return cannotHonour("a pause that drops the memory", memoryStays)
	case request.RequireHealthyGuest:
		return cannotHonour("a strict pause", "a pause never asks the guest")
	}
	session, err := e.find(r.Context(), r.PathValue("id"))
	if err != nil {
		return err
	}
	stop, already := stopRequest(session, "an E2B SDK's pause"), slices.ContainsFunc(session.GetHolds(), isOwnPause)
	var receipt *pb.Receipt
	if already {
		receipt, err = e.latestReceipt(r.Context(), stop.GetScope())
	} else {
		receipt, err = e.fleet.Stops.Pause(r.Context(), stop)
	}
	// The receipt has come at its deadline if not before, when a node that is cut off has frozen its VMs, unless it spares them.
	for _, party := range receipt.GetParties() {
		if !party.GetConfirmed() && party.GetKeepRunning() > 0 {
			return transport.Errorf(connect.CodeUnavailable, "sandbox %s is held, but may still run: its node has not answered, and its pool has keep_running", session.GetId())
		}
	}
	if err == nil && already {
		return transport.Errorf(connect.CodeAlreadyExists, "sandbox %s is paused already", session.GetId())
	}
	return noContent(w, err)
}

// latestReceipt waits as the stop itself did. It returns nil if the receipt is no longer kept.
func (e *endpoint) latestReceipt(ctx context.Context, scope *pb.Scope) (*pb.Receipt, error) {
	listed, err := e.fleet.Stops.ListReceipts(ctx, &pb.ListReceiptsRequest{Scope: scope, PageSize: 1})
	if len(listed.GetReceipts()) == 0 {
		return nil, err
	}
	return e.fleet.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: listed.GetReceipts()[0].GetId()})
}

func stopRequest(session *pb.Session, reason string) *pb.StopRequest {
	return &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopeSession, Name: session.GetId()}, Reason: reason}
}

func refuseHeld(action, id string, holds []*pb.Hold) error {
	hold := holds[0]
	return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalHeld},
		"cannot %s sandbox %s: its %s has a hold of kind %s (%s), which no SDK call lifts; ask an operator",
		action, id, hold.GetScope().GetKind(), hold.GetKind(), cmp.Or(hold.GetReason(), "no reason is shown"))
}

// connect changes nothing while the sandbox has a hold that is not its own pause.
func (e *endpoint) connect(w http.ResponseWriter, r *http.Request, caller harness) error {
	var request struct {
		Timeout *uint32 `json:"timeout"`
		Memory  *bool   `json:"memory"`
		size
	}
	if err := readBody(w, r, &request); err != nil {
		return err
	}
	if is(request.Memory, false) {
		return cannotHonour("a reboot on resume", memoryStays)
	}
	ctx, id := r.Context(), r.PathValue("id")
	session, err := e.find(ctx, id)
	if err := cmp.Or(err, request.check(session.GetVcpus(), session.GetMemoryMib())); err != nil {
		return err
	}
	if others := slices.DeleteFunc(slices.Clone(session.GetHolds()), isOwnPause); len(others) > 0 {
		return refuseHeld("connect to", id, others)
	}

	status, paused := http.StatusOK, len(session.GetHolds()) > 0
	if err := e.renew(ctx, id, request.Timeout, paused); err != nil {
		return err
	}
	if paused {
		resume := stopRequest(session, "an E2B SDK's connect")
		resume.Kind, status = api.HoldHarness, http.StatusCreated
		if _, err := e.fleet.Stops.Resume(ctx, resume); err != nil {
			return err
		}
	}
	// This also finds a hold that has come meanwhile, or that only the node knows of.
	if _, err := e.fleet.Guest.Wake(ctx, &pb.WakeRequest{Session: id}); err != nil {
		return err
	}
	if session, err = e.find(ctx, id); err == nil {
		reply(w, status, e.opened(session, caller))
	}
	return err
}

// renew gives a paused sandbox a new timeout, and a running one only a longer one.
func (e *endpoint) renew(ctx context.Context, id string, timeout *uint32, paused bool) error {
	request := &pb.SetSessionTimeoutRequest{Id: id, Timeout: durationpb.New(defaultTimeout), OnlyLonger: !paused}
	if timeout != nil {
		request.Timeout = seconds(*timeout)
	}
	_, err := e.fleet.Sessions.SetSessionTimeout(ctx, request)
	if timeout == nil && connect.CodeOf(err) == connect.CodeOutOfRange {
		// Nobody asked for the default, so it gives way to what is left of the pool's ttl.
		_, err = e.fleet.Sessions.SetSessionTimeout(ctx, &pb.SetSessionTimeoutRequest{Id: id})
	}
	return err
}
