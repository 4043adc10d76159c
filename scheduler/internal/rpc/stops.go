package rpc

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/receipt"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	maxReasonBytes = 512
	// firstLocalHold is where page tokens go on from the holds of the log to those of the nodes.
	firstLocalHold = 1 << 62
)

type stopService struct{ *Backend }

func (v stopService) Pause(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return v.hold(ctx, api.ActionPause, request)
}

func (v stopService) Revoke(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return v.hold(ctx, api.ActionRevoke, request)
}

func (v stopService) hold(ctx context.Context, action string, request *pb.StopRequest) (*pb.Receipt, error) {
	if request.GetDryRun() || request.GetRate() > 0 {
		return nil, invalid("dry_run and rate are only for a resume, so this %s was not carried out; leave them out", action)
	}
	// A pause keeps the evidence as it is, and so is not refused for asking.
	keep := request.GetKeepEvidence() && action == api.ActionRevoke
	if keep && request.GetScope().GetKind() == api.ScopeNode {
		return nil, invalid("a revoked node is banned, so no evidence could be had from it, and nothing was revoked; " +
			"run `bulkhead node pause`, then `bulkhead session capture` for each of its sessions, and then revoke it")
	}
	ticket := newTicket(authz.CallerOf(ctx), action, request)
	if keep {
		ticket.Digest = digest(string(ticket.GetDigest()), "keep_evidence")
	}
	add := &wire.AddHold{Ticket: ticket, KeepEvidence: keep, Hold: &pb.Hold{
		Id: newID("h-"), Scope: fleet.ScopeOf(request.GetScope()).Proto(), Action: action,
		Kind: ticket.GetKind(), Who: ticket.GetWho(), Reason: ticket.GetReason(),
	}}
	return v.stop(ctx, request, ticket, &wire.Command{Kind: &wire.Command_AddHold{AddHold: add}})
}

func (v stopService) Resume(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	caller, scope := authz.CallerOf(ctx), fleet.ScopeOf(request.GetScope())
	lift := &wire.LiftHolds{
		Scope: scope.Proto(), Ticket: newTicket(caller, api.ActionResume, request), Kinds: caller.Lifts(),
		Rate: request.GetRate(), Ramp: newID("h-"), LocalHolds: v.localHoldsOver(scope),
	}
	if kind := request.GetKind(); kind != "" {
		if kind == api.HoldRamp {
			return nil, invalid("a gradual resume is ended by a resume that names no kind")
		}
		if !slices.Contains(lift.Kinds, kind) {
			return nil, transport.Errorf(connect.CodePermissionDenied, "the role %q may not lift holds of kind %.64q", caller.Role, kind)
		}
		lift.Kinds = []string{kind}
	}
	if !request.GetDryRun() {
		return v.stop(ctx, request, lift.GetTicket(), &wire.Command{Kind: &wire.Command_LiftHolds{LiftHolds: lift}})
	}
	if err := v.Raft.ConfirmLeader(ctx); err != nil {
		return nil, err
	}
	return state.Query(v.State, func(s *state.State) (*pb.Receipt, error) {
		if err := caller.CheckOwns(s, scope); err != nil {
			return nil, err
		}
		stop, err := s.PreviewLift(lift)
		if err != nil {
			return nil, err
		}
		preview := stop.Head(lift.GetTicket(), api.ActionResume, scope)
		preview.DryRun = true
		return preview, nil
	})
}

// newTicket tidies the reason and hashes the key, and refuses neither: a stop must not fail over its wording.
func newTicket(caller authz.Caller, action string, request *pb.StopRequest) *wire.Ticket {
	reason := strings.Join(strings.FieldsFunc(request.GetReason(), func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }), " ")
	// Each caller has keys of its own, so that none can find or block another's.
	id := digest(caller.Name, string(caller.Role), caller.Tenant, strings.Join(caller.Pools, ","), cmp.Or(request.GetIdempotencyKey(), rand.Text()))
	return &wire.Ticket{
		Receipt: "r-" + strings.ToLower(base32.StdEncoding.EncodeToString(id)[:16]),
		Digest:  digest(action, request.GetScope().GetKind(), request.GetScope().GetName(), reason, fmt.Sprint(request.GetRate()), request.GetKind()),
		Kind:    caller.HoldKind(), Who: caller.Name, Reason: transport.Clip(reason, maxReasonBytes), Margin: durationpb.New(receipt.Margin),
	}
}

func digest(parts ...string) []byte {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return sum[:]
}

func (v stopService) stop(ctx context.Context, request *pb.StopRequest, ticket *wire.Ticket, command *wire.Command) (*pb.Receipt, error) {
	if err := checkUrgentName(request.GetScope().GetName()); err != nil {
		return nil, err
	}
	record, err := state.Query(v.State, func(s *state.State) (*wire.ReceiptRecord, error) {
		// A repeat is answered even if its session has been pruned since. The log catches those that race.
		if first := s.Receipt(ticket.GetReceipt()); bytes.Equal(first.GetDigest(), ticket.GetDigest()) {
			return first, nil
		}
		return nil, authz.CallerOf(ctx).CheckOwns(s, fleet.ScopeOf(request.GetScope()))
	})
	if record == nil && err == nil {
		var result state.Result
		result, err = v.Raft.Propose(ctx, command)
		record = result.Receipt
	}
	if err != nil {
		return nil, err
	}
	return v.await(ctx, record, request.GetWait())
}

// checkUrgentName keeps names that nothing can have from filling the lane that stops wait in.
func checkUrgentName(name string) error {
	if len(name) > maxTextBytes {
		return invalid("nothing has a name of %d bytes; check the name", len(name))
	}
	return nil
}

// localHoldsOver returns the nodes' own holds that a resume of this scope cannot lift and should name.
func (v stopService) localHoldsOver(scope fleet.Scope) (holds []*pb.Hold) {
	reported := v.Presence.LocalHolds()
	v.State.Read(func(s *state.State) {
		for _, hold := range reported {
			whole := scope.Kind == api.ScopeFleet || scope == fleet.Scope{Kind: api.ScopeNode, Name: hold.GetNode()}
			if len(holds) < state.MaxRemainingHolds && (whole || s.HoldsLocally(hold, scope)) {
				holds = append(holds, hold)
			}
		}
	})
	return holds
}

// checkScopeFilter refuses a misspelt scope, for which an empty list would say that nothing was stopped.
func checkScopeFilter(scope *pb.Scope) error {
	if scope != nil && (!slices.Contains(fleet.ScopeKinds, scope.GetKind()) || (scope.GetKind() == api.ScopeFleet) != (scope.GetName() == "")) {
		return invalid("a scope's kind is one of %s, and all but the fleet need a name", strings.Join(fleet.ScopeKinds, ", "))
	}
	return nil
}

func passesScopeFilter(filter, scope *pb.Scope) bool {
	return filter == nil || fleet.ScopeOf(filter) == fleet.ScopeOf(scope)
}

func (v stopService) ListHolds(ctx context.Context, request *pb.ListHoldsRequest) (*pb.ListHoldsResponse, error) {
	after, err := parsePageToken(request.GetPageToken())
	if err := cmp.Or(checkScopeFilter(request.GetScope()), err); err != nil {
		return nil, err
	}
	page := &pb.ListHoldsResponse{}
	for _, record := range v.holdsSeenBy(authz.CallerOf(ctx), func(fleet.Scope) bool { return false }) {
		if record.GetSequence() <= after || !passesScopeFilter(request.GetScope(), record.GetHold().GetScope()) {
			continue
		}
		if len(page.Holds) == pageSize(request.GetPageSize()) {
			page.NextPageToken = pageToken(after)
			break
		}
		page.Holds, after = append(page.Holds, record.GetHold()), record.GetSequence()
	}
	return page, nil
}

// holdsSeenBy returns the holds and supervisions on the caller's own scopes and on those that also admits,
// oldest first, and then the local ones.
func (b *Backend) holdsSeenBy(caller authz.Caller, also func(fleet.Scope) bool) (records []*wire.HoldRecord) {
	local := b.Presence.LocalHolds()
	b.State.Read(func(s *state.State) {
		records = s.HoldsAndSupervisions()
		for i, hold := range local {
			// A node can name any scope, and must not get to write in the list of a tenant that it does not run.
			if !caller.Confined() || s.HoldsLocally(hold, fleet.Scope{Kind: api.ScopeTenant, Name: caller.Tenant}) {
				records = append(records, &wire.HoldRecord{Sequence: firstLocalHold + uint64(i), Hold: hold})
			}
		}
		records = slices.DeleteFunc(records, func(record *wire.HoldRecord) bool {
			scope := fleet.ScopeOf(record.GetHold().GetScope())
			return !caller.Owns(s, scope) && !also(scope)
		})
	})
	return records
}
