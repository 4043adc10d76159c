package cli

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// statusTimeout is for each question. It is shorter than other commands' patience: that no leader answers is an answer too.
const statusTimeout = 5 * time.Second

func (a *app) statusCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "status",
		Short: "Say whether the fleet is well, what waits and what is stopped",
		Long: `Say whether the fleet is well, what waits and what is stopped.

A tenant's token sees its own sessions, and the holds that stop them. With no leader, it shows the
servers alone and exits 1. Otherwise it exits 0, whatever it has found.
With --json it prints "problems", a list of sentences that is empty if all is well, and "token",
"servers" and "fleet", each of which is null if it was not to be had.`,
		Example: "  bulkhead status\n  bulkhead status --json | jq -e '.problems == []'",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			s, err := a.fetchStatus(ctx)
			if err != nil {
				return err
			}
			result := map[string]any{"problems": s.problems(), "token": orNull(s.token), "servers": orNull(s.servers), "fleet": orNull(s.fleet)}
			if err := a.print(result, s.render); err != nil || s.outage == nil {
				return err
			}
			return exitStatus(exitFailure)
		}),
	}
}

func orNull(message proto.Message) any {
	if !message.ProtoReflect().IsValid() {
		return nil
	}
	return messageJSON{message}
}

// status is what could be learnt. Any of its parts may be missing.
type status struct {
	token   *pb.Token
	servers *pb.ListServersResponse
	fleet   *pb.FleetStatus
	// outage is why a question that the token may ask has no answer.
	outage error
}

// fetchStatus asks only what the token may, so that it leaves no denial in the audit trail.
func (a *app) fetchStatus(ctx context.Context) (s status, err error) {
	defer a.showProgress(ctx, saying("asking the servers"))()
	s.token, s.outage = askBriefly(ctx, a.client.Tokens.GetOwnToken, &pb.GetOwnTokenRequest{})
	switch {
	case s.outage != nil && !isOutage(s.outage):
		return s, s.outage
	case s.outage != nil:
		// Any server answers this one by itself. A refusal, too, shows that one is there.
		if s.servers, err = askBriefly(ctx, a.client.Servers.ListServers, &pb.ListServersRequest{}); isOutage(err) {
			return s, s.outage
		}
		return s, nil
	case s.token.State != api.TokenActive || s.token.Role == api.RoleStopper || s.token.Role == api.RoleVerifier:
		return s, nil
	}
	if s.token.Tenant == "" {
		s.servers, s.outage = askBriefly(ctx, a.client.Servers.ListServers, &pb.ListServersRequest{})
	}
	s.fleet, err = askBriefly(ctx, a.client.Fleet.GetFleetStatus, &pb.GetFleetStatusRequest{})
	s.outage = cmp.Or(err, s.outage)
	return s, nil
}

func askBriefly[Q, A any](ctx context.Context, call func(context.Context, Q) (A, error), request Q) (A, error) {
	timed, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	answer, err := call(timed, request)
	if connect.CodeOf(err) == connect.CodeDeadlineExceeded {
		err = transport.Errorf(connect.CodeUnavailable, "no answer came within %s", statusTimeout)
	}
	return answer, err
}

// problems lists what is wrong. What somebody has ordered, such as a hold or a drain, is not.
func (s status) problems() []string {
	problems := []string{}
	add := func(format string, args ...any) { problems = append(problems, fmt.Sprintf(format, args...)) }
	switch {
	case s.servers != nil && !s.servers.Quorum:
		add("%s", noQuorum)
	case s.outage != nil && s.token == nil:
		add("No leader answers, so nothing more is known: %s", causeOf(s.outage))
	case s.outage != nil:
		add("Some of the status is missing: %s", causeOf(s.outage))
	case s.token.State == api.TokenSuspended:
		add("Token %s is suspended after a restore or recovery; an operator can run `bulkhead token confirm %[1]s`", s.token.Name)
	}
	for _, server := range s.servers.GetServers() {
		if server.State == api.ServerUnreachable {
			add("Server %s does not answer at %s", server.Name, server.Address)
		}
	}
	if s.seesHosts() && len(s.fleet.Partitions) == 0 {
		add("No node has joined, so no session can run; see `bulkhead node token --help`")
	}
	nodes := s.allPartitions().Nodes
	for _, state := range ailments {
		if nodes[state] > 0 {
			add("%s %s; see `bulkhead node list --state %[2]s`", plural(nodes[state], "node"), state)
		}
		if count := s.fleet.GetGateways()[state]; count > 0 {
			add("%s %s; see `bulkhead gateway list`", plural(count, "gateway"), state)
		}
	}
	for _, receipt := range s.fleet.GetUnconfirmedReceipts() {
		if time.Now().After(receipt.Deadline.AsTime()) {
			add("The %s of %s is unconfirmed past its deadline; see `bulkhead receipt show %s`", receipt.Action, formatScope(receipt.Scope), receipt.Id)
		}
	}
	return problems
}

// ailments are the states of a node or a gateway that nobody has asked for.
var ailments = []string{api.NodeUnreachable, api.NodeUnfit, api.NodeSuspended}

func (s status) seesHosts() bool { return s.fleet != nil && s.token.Tenant == "" }

func (s status) allPartitions() *pb.PartitionStatus {
	all := &pb.PartitionStatus{Nodes: map[string]uint32{}}
	for _, partition := range s.fleet.GetPartitions() {
		all.Cores, all.FreeCores = all.Cores+partition.Cores, all.FreeCores+partition.FreeCores
		for state, count := range partition.Nodes {
			all.Nodes[state] += count
		}
	}
	return all
}
