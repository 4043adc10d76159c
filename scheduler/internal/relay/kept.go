package relay

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	nodesAtOnce = 128
	listTimeout = 5 * time.Second
)

// keeper is a node that may have evidence, and its answer.
type keeper struct {
	node pki.Node
	// address is empty if the node is revoked.
	address string

	link     *link
	answered bool
	evidence []*pb.Evidence
}

// ListEvidence asks the nodes, because evidence outlasts the servers' record of its session.
func (v *Evidence) ListEvidence(ctx context.Context, request *pb.ListEvidenceRequest) (*pb.ListEvidenceResponse, error) {
	keepers, err := v.ask(ctx, request)
	if err != nil {
		return nil, err
	}
	list := &pb.ListEvidenceResponse{}
	for _, k := range keepers {
		if list.Evidence = append(list.Evidence, k.evidence...); !k.answered {
			list.UnreachableNodes = append(list.UnreachableNodes, k.node.Name)
		}
	}
	slices.SortFunc(list.Evidence, func(a, b *pb.Evidence) int {
		// "kept" comes before "capturing", which has no time yet.
		return cmp.Or(cmp.Compare(b.GetState(), a.GetState()), a.GetKeptAt().AsTime().Compare(b.GetKeptAt().AsTime()), cmp.Compare(a.GetSession(), b.GetSession()))
	})
	return list, nil
}

func (v *Evidence) ask(ctx context.Context, request *pb.ListEvidenceRequest) ([]*keeper, error) {
	caller := authz.CallerOf(ctx)
	keepers, err := state.Query(v.relay.state, func(s *state.State) ([]*keeper, error) { return whomToAsk(s, caller, request) })
	if err != nil {
		return nil, err
	}
	var asking errgroup.Group
	asking.SetLimit(nodesAtOnce)
	for _, k := range keepers {
		if k.address == "" {
			continue
		}
		asking.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, listTimeout)
			defer cancel()
			k.link = v.relay.linkTo(k.node, k.address)
			answer, err := k.link.evidence().ListEvidence(ctx, &pb.ListEvidenceRequest{})
			k.answered, k.evidence = err == nil, answer.GetEvidence()
			return nil
		})
	}
	_ = asking.Wait() // Each has noted its own failure.
	v.relay.state.Read(func(s *state.State) {
		for _, k := range keepers {
			k.evidence = slices.DeleteFunc(k.evidence, func(e *pb.Evidence) bool {
				e.Node = k.node.Name
				return !unsetOr(request.GetSession(), e.GetSession()) || !unsetOr(request.GetPool(), e.GetPool()) || !visible(s, caller, e)
			})
		}
	})
	return keepers, ctx.Err()
}

func unsetOr(filter, value string) bool { return filter == "" || filter == value }

// visible takes a node's word only where the servers no longer know better, and then not for a tenant.
func visible(s *state.State, caller authz.Caller, e *pb.Evidence) bool {
	session, err := s.Session(e.GetSession())
	if err != nil {
		return !caller.Confined()
	}
	return session.Placement.Node == e.GetNode() && session.Spec.GetPool() == e.GetPool() && caller.OwnsPool(e.GetPool())
}

// whomToAsk sends a tenant only to nodes that are known to have evidence of its own. So it learns of no
// other node, and cannot have the whole fleet asked.
func whomToAsk(s *state.State, caller authz.Caller, request *pb.ListEvidenceRequest) (keepers []*keeper, err error) {
	if pool := request.GetPool(); pool != "" {
		if _, _, err := fleet.SplitPool(pool); err != nil {
			return nil, connect.NewError(connect.CodeInvalidArgument, err)
		} else if !caller.OwnsPool(pool) {
			return nil, caller.Outside("pool " + pool)
		}
	}
	hosts := map[string]bool{}
	note := func(session *state.Session) {
		if session.Evidence == api.EvidenceCapturing || session.Evidence == api.EvidenceKept {
			hosts[session.Placement.Node] = true
		}
	}
	session, unknown := caller.Session(s, request.GetSession())
	switch {
	case !caller.Confined() && request.GetNode() != "":
		if _, err := s.Node(request.GetNode()); err != nil {
			return nil, err
		}
		hosts = nil
	case unknown == nil && !caller.Confined():
		hosts[session.Placement.Node] = true // A restore may have lost the revoke that kept it.
	case unknown == nil:
		note(session)
	case !caller.Confined():
		hosts = nil
	case request.GetSession() != "":
		return nil, unknown
	default:
		for session := range s.Sessions(0) {
			if session.Evidence != "" && caller.OwnsPool(session.Spec.GetPool()) {
				note(session)
			}
		}
	}
	for _, node := range s.Nodes() {
		if node.Offer == nil || hosts != nil && !hosts[node.Name] || !unsetOr(request.GetNode(), node.Name) {
			continue
		}
		k := &keeper{node: node.Identity()}
		if !node.Revoked {
			k.address = node.Offer.GetAddress()
		}
		keepers = append(keepers, k)
	}
	return keepers, nil
}

// locate returns the link to the one node that has kept a session's evidence.
func (v *Evidence) locate(ctx context.Context, request *pb.EvidenceRequest) (*link, error) {
	id := request.GetSession()
	if id == "" {
		return nil, transport.Errorf(connect.CodeInvalidArgument, "the request names no session; `bulkhead evidence list` shows those that have evidence")
	}
	keepers, err := v.ask(ctx, &pb.ListEvidenceRequest{Session: id, Node: request.GetNode()})
	if err != nil {
		return nil, err
	}
	var having []*keeper
	var silent []string
	for _, k := range keepers {
		if len(k.evidence) > 0 {
			having = append(having, k)
		} else if !k.answered {
			silent = append(silent, k.node.Name)
		}
	}
	refuse := func(format string, args ...any) (*link, error) {
		return nil, transport.Errorf(connect.CodeFailedPrecondition, format, args...)
	}
	switch {
	case len(having) > 1:
		return refuse("nodes %s and %s both claim evidence of session %s; choose one with --node", having[0].node.Name, having[1].node.Name, id)
	case len(having) == 1 && having[0].evidence[0].GetState() != api.EvidenceKept:
		return refuse("session %s is still being captured; wait, or read its frozen VM with `bulkhead session capture %[1]s`", id)
	case len(having) == 1:
		return having[0].link, nil
	case len(silent) > 0:
		return refuse("cannot find evidence of session %.64q, but these nodes are revoked or do not answer: %.256s; see `bulkhead node list`", id, strings.Join(silent, ", "))
	}
	return refuse("no evidence of session %.64q is kept: it was not revoked with --keep-evidence, or its capture failed, has expired or was deleted; see `bulkhead evidence list`", id)
}
