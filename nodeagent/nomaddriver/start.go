package nomaddriver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

const (
	handleVersion = 1
	// admitTimeout outlasts an election among Bulkhead's servers.
	admitTimeout = 30 * time.Second
	retryTypeURL = "type.googleapis.com/hashicorp.nomad.plugins.shared.structs.RecoverableError"
)

// start returns once the session is placed, before its VM has booted. A repeat, even to another
// plugin, gets the same session: the servers know the task by its id.
func (d *driver) start(ctx context.Context, request *plugpb.StartRequest) (*plugpb.StartReply, error) {
	given := request.GetTask()
	if known, err := d.task(given.GetId()); err == nil {
		return &plugpb.StartReply{Handle: known.handle}, nil
	}
	session, err := d.admit(ctx, given)
	if err != nil {
		// Nomad's reader would wait some seconds for the FIFOs to be opened.
		if pipes, err := openPipes(given); err == nil {
			pipes.close()
		}
		return nil, err
	}
	// Nomad stores the handle, so it leaves out the environment and its tokens.
	handle := &plugpb.Handle{Version: handleVersion, State: plugpb.State_STATE_RUNNING, Session: []byte(session.GetId()), Task: &plugpb.Task{
		Id: given.GetId(), Name: given.GetName(), AllocId: given.GetAllocId(),
		AllocDir: given.GetAllocDir(), StdoutPath: given.GetStdoutPath(), StderrPath: given.GetStderrPath(),
	}}
	output, err := d.beginOutput(handle)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("cannot take the task's output: %w", err), d.stopSession(ctx, session.GetId(), 0))
	}
	d.emit(handle, "Bulkhead admitted session %s of pool %s to node %s, on CPUs %v", session.GetId(), session.GetPool(), session.GetNode(), session.GetCpus())
	d.adopt(handle, output, api.SessionStarting)
	return &plugpb.StartReply{Handle: handle}, nil
}

func (d *driver) admit(ctx context.Context, given *plugpb.Task) (*pb.Session, error) {
	request, err := admissionFor(given)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	ctx, cancel := context.WithTimeout(ctx, admitTimeout)
	defer cancel()
	for pauses := (transport.Backoff{}); ; {
		session, err := d.askToAdmit(ctx, request)
		if err == nil {
			return session, nil
		}
		if answered(err) || pauses.Wait(ctx) != nil {
			return nil, admissionError(err)
		}
	}
}

func (d *driver) askToAdmit(ctx context.Context, request *wire.AdmitTaskRequest) (*pb.Session, error) {
	servers, err := d.node.connect()
	if err != nil {
		return nil, err
	}
	response, err := servers.admissions.AdmitTask(ctx, request)
	return response.GetSession(), err
}

// answered tells a server's verdict from a failure to get one.
func answered(err error) bool {
	code := connect.CodeOf(err)
	return connect.IsWireError(err) && code != connect.CodeUnavailable && code != connect.CodeDeadlineExceeded &&
		api.RefusalOf(err).GetReason() != api.RefusalRateLimited
}

// admissionError lets the task be restarted here only if time may help. Otherwise the allocation
// fails at once, and its reschedule policy finds it another node.
func admissionError(err error) error {
	switch {
	case !answered(err):
		return restartable("Bulkhead cannot admit the task just now: " + messageOf(err))
	case api.RefusalOf(err).GetReason() == api.RefusalHeld && connect.CodeOf(err) != connect.CodePermissionDenied: // Paused, and not revoked.
		return restartable("Bulkhead refused the task: " + messageOf(err))
	}
	// Connect's codes are gRPC's.
	return status.Error(codes.Code(connect.CodeOf(err)), "Bulkhead refused the task: "+messageOf(err))
}

func restartable(message string) error {
	detail, err := proto.Marshal(&plugpb.Retry{Allowed: true})
	if err != nil {
		return err
	}
	failure := status.New(codes.FailedPrecondition, message).Proto()
	failure.Details = []*anypb.Any{{TypeUrl: retryTypeURL, Value: detail}}
	return status.ErrorProto(failure)
}

// recover follows a session again, and never asks for one: Nomad also sends the handles of tasks
// that have ended. It needs no server, since Nomad destroys a task that cannot be recovered.
func (d *driver) recover(_ context.Context, request *plugpb.RecoverRequest) (*plugpb.Empty, error) {
	handle := request.GetHandle()
	if handle.GetVersion() != handleVersion || len(handle.GetSession()) == 0 {
		return nil, fmt.Errorf("cannot read a task's handle of version %d; run the release of the driver that started it", handle.GetVersion())
	}
	if _, err := d.task(handle.GetTask().GetId()); err == nil {
		return &plugpb.Empty{}, nil
	}
	output, err := d.resumeOutput(handle)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		d.emit(handle, "Bulkhead cannot look after the task's output (%v); `bulkhead session logs %s` has it", err, handle.GetSession())
	}
	d.adopt(handle, output, api.SessionRunning)
	return &plugpb.Empty{}, nil
}
