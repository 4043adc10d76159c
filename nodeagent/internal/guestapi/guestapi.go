// Package guestapi serves the guest API to the servers, from this node's VMs and logs.
package guestapi

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"strings"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/spool"
)

// Service implements bulkheadv1connect.GuestServiceHandler.
type Service struct {
	Sessions *reconcile.Reconciler
	Logs     *spool.Store
}

var codes = map[guestclient.Code]connect.Code{
	guestclient.CodeNotFound: connect.CodeNotFound,
	guestclient.CodeExists:   connect.CodeAlreadyExists,
	guestclient.CodeInvalid:  connect.CodeInvalidArgument,
	guestclient.CodeLimit:    connect.CodeResourceExhausted,
}

func (v *Service) call(ctx context.Context, session string, operation func(*guestclient.Client) error) error {
	return v.coded(session, v.Sessions.Call(ctx, session, operation))
}

// coded gives the failure of a call a code.
func (v *Service) coded(session string, err error) error {
	if refusal, ok := errors.AsType[*guestclient.Error](err); ok {
		if code, ok := codes[refusal.Code]; ok {
			return connect.NewError(code, refusal)
		}
		return connect.NewError(connect.CodeFailedPrecondition, refusal)
	}
	switch {
	case err == nil || connect.CodeOf(err) != connect.CodeUnknown:
		return err
	case errors.Is(err, reconcile.ErrHeld):
		return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalHeld},
			"session %s is held: %w; `bulkhead hold list` says why", session, err)
	case !v.Sessions.HasGuest(session):
		return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalNotRunning}, "%w", reconcile.ErrNoGuest)
	}
	return connect.NewError(connect.CodeUnavailable, err)
}

func invalid(format string, args ...any) error {
	return transport.Errorf(connect.CodeInvalidArgument, format, args...)
}

// StartProcess leaves the command, its id and its user for the guest to judge.
func (v *Service) StartProcess(ctx context.Context, request *pb.StartProcessRequest) (*pb.StartProcessResponse, error) {
	if request.GetProcess() == api.MainProcess {
		return nil, invalid("%q is the session's own command; choose another process id", api.MainProcess)
	}
	if err := fleet.ValidateEnv(request.GetEnv()); err != nil {
		return nil, invalid("%w", err)
	}
	if timeout := request.GetTimeout(); timeout != nil && timeout.AsDuration() <= 0 {
		return nil, invalid("a process's timeout must be more than 0s; leave it out for none")
	}
	process := guestclient.Process{
		ID: request.GetProcess(), Argv: request.GetCommand(), Env: reconcile.Environ(request.GetEnv()),
		User: request.GetUnixUser(), Workdir: request.GetWorkdir(), Stdin: request.GetStdin(),
		Timeout: request.GetTimeout().AsDuration(), DropUnread: request.GetDropUnread(),
	}
	if request.GetTerminal() != nil {
		process.Terminal = new(sizeOf(request.GetTerminal()))
	}
	started := &pb.StartProcessResponse{Process: process.ID}
	return started, v.callUnlessHeld(ctx, request.GetSession(), func(guest *guestclient.Client) (err error) {
		started.Pid, err = guest.Start(ctx, process)
		return err
	})
}

// ListProcesses passes on what the guest says.
func (v *Service) ListProcesses(ctx context.Context, request *pb.ListProcessesRequest) (*pb.ListProcessesResponse, error) {
	list := &pb.ListProcessesResponse{}
	return list, v.callUnlessHeld(ctx, request.GetSession(), func(guest *guestclient.Client) error {
		running, err := guest.ListProcesses(ctx)
		for _, p := range running {
			env := map[string]string{}
			for _, entry := range p.Env {
				name, value, _ := strings.Cut(entry, "=")
				env[name] = value
			}
			list.Processes = append(list.Processes, &pb.Process{
				Id: p.ID, Pid: p.PID, Command: p.Argv, Env: env, Workdir: p.Workdir, Terminal: p.Terminal != nil, UnreadOffset: p.Unread,
			})
		}
		return err
	})
}

func sizeOf(size *pb.TerminalSize) guestclient.Size {
	return guestclient.Size{Rows: uint16(min(size.GetRows(), math.MaxUint16)), Columns: uint16(min(size.GetColumns(), math.MaxUint16))}
}

// AttachProcess reads the main process from the log, and ends without an exit code: the servers have that.
func (v *Service) AttachProcess(ctx context.Context, request *pb.AttachProcessRequest, stream *connect.ServerStream[pb.ProcessEvent]) error {
	emit := stream.Send
	if !request.GetNoFollow() {
		var stop func()
		emit, stop = v.announceLocalHolds(ctx, request.GetSession(), stream)
		defer stop()
	}
	send := func(offset uint64, stderr bool, data []byte) error {
		return emit(&pb.ProcessEvent{Event: &pb.ProcessEvent_Output{Output: &pb.Output{Offset: offset, Stderr: stderr, Data: data}}})
	}
	if request.GetProcess() == api.MainProcess {
		err := v.Logs.Read(ctx, request.GetSession(), request.GetOffset(), !request.GetNoFollow(), func(c spool.Chunk) error {
			return send(c.Offset, c.Stderr, c.Data)
		})
		if errors.Is(err, fs.ErrNotExist) {
			return transport.Errorf(connect.CodeNotFound, "the node no longer has the log of session %s; it keeps only the latest", request.GetSession())
		}
		return err
	}
	return v.call(ctx, request.GetSession(), func(guest *guestclient.Client) error {
		code, err := guest.Attach(ctx, request.GetProcess(), request.GetOffset(), func(o guestclient.Output) error {
			return send(o.Offset, o.Stderr, o.Data)
		})
		if err != nil {
			return err
		}
		return emit(&pb.ProcessEvent{Event: &pb.ProcessEvent_ExitCode{ExitCode: int32(code)}})
	})
}

// WriteStdin returns once the guest has taken the data.
func (v *Service) WriteStdin(ctx context.Context, request *pb.WriteStdinRequest) (*pb.WriteStdinResponse, error) {
	if len(request.GetData()) > api.MaxChunkBytes {
		return nil, invalid("one write takes at most %d bytes; split it", api.MaxChunkBytes)
	}
	offset := request.GetOffset()
	if request.GetAppend() {
		if offset != 0 {
			return nil, invalid("a write has an offset or appends; leave one of the two out")
		}
		offset = guestclient.AtEnd
	}
	return &pb.WriteStdinResponse{}, v.call(ctx, request.GetSession(), func(guest *guestclient.Client) error {
		return guest.WriteStdin(ctx, request.GetProcess(), offset, request.GetData(), request.GetClose())
	})
}

// SignalProcess signals the process's group.
func (v *Service) SignalProcess(ctx context.Context, request *pb.SignalProcessRequest) (*pb.SignalProcessResponse, error) {
	return &pb.SignalProcessResponse{}, v.callUnlessHeld(ctx, request.GetSession(), func(guest *guestclient.Client) error {
		return guest.Signal(ctx, request.GetProcess(), int(request.GetSignal()))
	})
}

// Wake asks nothing of the guest: any call wakes it.
func (v *Service) Wake(ctx context.Context, request *pb.WakeRequest) (*pb.WakeResponse, error) {
	return &pb.WakeResponse{}, v.callUnlessHeld(ctx, request.GetSession(), func(*guestclient.Client) error { return nil })
}

// ResizeTerminal changes the size of the process's terminal.
func (v *Service) ResizeTerminal(ctx context.Context, request *pb.ResizeTerminalRequest) (*pb.ResizeTerminalResponse, error) {
	return &pb.ResizeTerminalResponse{}, v.call(ctx, request.GetSession(), func(guest *guestclient.Client) error {
		return guest.Resize(ctx, request.GetProcess(), sizeOf(request.GetTerminal()))
	})
}
