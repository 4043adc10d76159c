package rpc

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nomad"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// maxPlans is how often a task's cores may go to the queue between a plan and its commit.
	maxPlans = 4
	// earlierRunWait is how long a restarted task waits for the cores of its last run.
	earlierRunWait = 15 * time.Second
	maxTaskIDBytes = 512
)

type nomadService struct {
	*Backend
	// turns has a channel of one slot for each node.
	turns sync.Map
}

// inTurn has a node's tasks take a step one at a time. Those that planned together would all choose
// the same cores, and a hostile node could take up every connection to Nomad.
func (v *nomadService) inTurn(ctx context.Context, node string, step func() error) error {
	stored, _ := v.turns.LoadOrStore(node, make(chan struct{}, 1))
	turn := stored.(chan struct{})
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
		return step()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// AdmitTask answers a repeat without asking Nomad, so that neither an outage nor an identity that has
// expired since can part a driver from its session.
func (v *nomadService) AdmitTask(ctx context.Context, request *wire.AdmitTaskRequest) (*wire.AdmitTaskResponse, error) {
	node := authz.CallerOf(ctx).Name
	if first, err := v.admitted(ctx, request.GetTaskId()); first != nil || err != nil {
		return first, err
	}
	spec, err := nomadSpec(request)
	if err != nil {
		return nil, invalid("cannot admit the task: %w", err)
	}
	if v.Nomad == nil {
		return nil, transport.Errorf(connect.CodeFailedPrecondition, "Bulkhead's servers know of no Nomad; start each with --nomad-addr and --nomad-token-file")
	}
	spec.Node, spec.Traceparent = node, authz.TraceparentOf(ctx)
	err = v.inTurn(ctx, node, func() (err error) {
		spec.Nomad, err = v.Nomad.Identify(ctx, node, request)
		return err
	})
	if err != nil {
		if unanswered, ok := errors.AsType[nomad.Unanswered](err); ok {
			v.Log.Warn().Err(unanswered.Cause).Str("node", node).Msg("cannot ask Nomad about a task")
		}
		return nil, err
	}
	if err := v.endEarlierRuns(ctx, spec); err != nil {
		return nil, v.refused(ctx, spec, err)
	}
	if err := v.inTurn(ctx, node, func() error { return v.place(ctx, spec) }); err != nil {
		return nil, v.refused(ctx, spec, err)
	}
	response, err := v.admitted(ctx, request.GetTaskId())
	if response == nil && err == nil {
		err = transport.Errorf(connect.CodeFailedPrecondition, "the task's session has ended already; try again")
	}
	return response, err
}

func (v *nomadService) admitted(ctx context.Context, taskID string) (*wire.AdmitTaskResponse, error) {
	caller := authz.CallerOf(ctx)
	return state.Query(v.State, func(s *state.State) (*wire.AdmitTaskResponse, error) {
		session := s.NomadSession(caller.Name, taskID)
		if session == nil {
			return nil, nil
		}
		if _, err := caller.Session(s, session.ID); err != nil {
			return nil, transport.Errorf(connect.CodeFailedPrecondition, "this run of the task began before the node joined again; restart it")
		}
		return &wire.AdmitTaskResponse{Session: s.Describe(session)}, nil
	})
}

// nomadSpec takes the fields that a job may set by name, so that a new one is not a node's to set unasked.
func nomadSpec(request *wire.AdmitTaskRequest) (*pb.SessionSpec, error) {
	if id := request.GetTaskId(); len(id) > maxTaskIDBytes || !strings.HasPrefix(id, request.GetAllocId()+"/"+request.GetTaskName()+"/") {
		return nil, errors.New("its id must be ALLOC_ID/TASK_NAME/SUFFIX, as Nomad gives it")
	}
	asked := request.GetSpec()
	spec := &pb.SessionSpec{
		Pool: asked.GetPool(), Group: asked.GetGroup(), User: asked.GetUser(), Params: asked.GetParams(),
		Command: asked.GetCommand(), Env: asked.GetEnv(), Files: asked.GetFiles(),
	}
	return spec, checkSpec(spec)
}

// endEarlierRuns stops what is left of the task's other runs, as when the answer to a start was lost.
// Nomad runs a task once at a time, so no driver follows them any more.
func (v *nomadService) endEarlierRuns(ctx context.Context, spec *pb.SessionSpec) error {
	earlier := func(s *state.State) (ids []string, err error) {
		node, err := s.Node(spec.GetNode())
		if err != nil {
			return nil, err
		}
		for _, run := range node.RunsOf(spec.GetNomad()) {
			if run.Spec.GetNomad().GetTaskId() != spec.GetNomad().GetTaskId() {
				ids = append(ids, run.ID)
			}
		}
		return ids, s.CheckNomadTask(spec)
	}
	ids, err := state.Query(v.State, earlier)
	if len(ids) == 0 || err != nil {
		return err
	}
	for _, id := range ids {
		stop := &wire.StopSession{Session: id, Grace: durationpb.New(0), Who: state.WhoNomad + ", which has restarted its task"}
		if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_StopSession{StopSession: stop}}); err != nil {
			return err
		}
	}
	waiting, cancel := context.WithTimeout(ctx, earlierRunWait)
	defer cancel()
	// However the wait ends, the plan that follows says whether there is room.
	_ = v.State.Await(waiting, func(s *state.State) (bool, error) {
		ids, err := earlier(s)
		return len(ids) == 0, err
	})
	return nil
}

func (v *nomadService) place(ctx context.Context, spec *pb.SessionSpec) error {
	id := newID("s-")
	for range maxPlans {
		where, err := v.Dispatcher.PlanNomadTask(id, spec)
		// A repeat that raced the first request may have found its own session in the way.
		if first, _ := v.admitted(ctx, spec.GetNomad().GetTaskId()); first != nil {
			return nil
		}
		if err != nil {
			return err
		}
		admit := &wire.AdmitNomadTask{Session: id, Spec: spec, Placement: wire.NewPlacement(where)}
		if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_AdmitNomadTask{AdmitNomadTask: admit}}); connect.CodeOf(err) != connect.CodeAborted {
			return err
		}
	}
	return transport.Errorf(connect.CodeResourceExhausted, "other sessions kept taking the room on node %s; try again", spec.GetNode())
}

// refused has the job stopped if its own pool is revoked, or Nomad would reschedule it for ever.
func (v *nomadService) refused(ctx context.Context, spec *pb.SessionSpec, refusal error) error {
	if state.IsRevocation(refusal) {
		order := &wire.OrderNomadStop{Pool: spec.GetPool(), Task: spec.GetNomad()}
		if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_OrderNomadStop{OrderNomadStop: order}}); err != nil {
			return err
		}
	}
	return refusal
}
