package e2b

import (
	"context"
	"slices"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

type command struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args,omitempty"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitempty"`
}

type terminal struct {
	Size struct {
		Cols uint32 `json:"cols"`
		Rows uint32 `json:"rows"`
	} `json:"size"`
}

func (t *terminal) size() *pb.TerminalSize {
	if t == nil {
		return nil
	}
	return &pb.TerminalSize{Rows: t.Size.Rows, Columns: t.Size.Cols}
}

// selection names a command by its pid in the guest.
type selection struct {
	Process struct {
		PID uint32 `json:"pid"`
	} `json:"process"`
}

type startRequest struct {
	Process command   `json:"process"`
	PTY     *terminal `json:"pty"`
	// Stdin is open unless this says otherwise.
	Stdin *bool `json:"stdin"`
}

// startCommand makes the call's timeout the command's too, as E2B does. A client that only hangs up leaves it running.
func (e *endpoint) startCommand(ctx context.Context, request *startRequest, stream *connect.ServerStream[commandEvent]) error {
	v, c := visitOf(ctx), request.Process
	start := &pb.StartProcessRequest{
		Session: v.sandbox, UnixUser: v.user, Command: append([]string{c.Cmd}, c.Args...), Env: c.Envs, Workdir: c.Cwd,
		Stdin: !is(request.Stdin, false), Terminal: request.PTY.size(), DropUnread: true,
	}
	if deadline, ok := ctx.Deadline(); ok {
		start.Timeout = durationpb.New(max(time.Until(deadline), time.Millisecond))
	}
	started, err := e.fleet.Guest.StartProcess(ctx, start)
	if err != nil {
		return err
	}
	return e.follow(ctx, &pb.Process{Id: started.GetProcess(), Pid: started.GetPid(), Terminal: request.PTY != nil}, true, stream)
}

func (e *endpoint) connectToCommand(ctx context.Context, request *selection, stream *connect.ServerStream[commandEvent]) error {
	process, err := e.selected(ctx, *request)
	if err != nil {
		return err
	}
	return e.follow(ctx, process, false, stream)
}

func (e *endpoint) processes(ctx context.Context) ([]*pb.Process, error) {
	list, err := e.fleet.Guest.ListProcesses(ctx, &pb.ListProcessesRequest{Session: visitOf(ctx).sandbox})
	return list.GetProcesses(), err
}

func (e *endpoint) selected(ctx context.Context, s selection) (*pb.Process, error) {
	processes, err := e.processes(ctx)
	if err != nil {
		return nil, err
	}
	if at := slices.IndexFunc(processes, func(p *pb.Process) bool { return p.GetPid() == s.Process.PID }); at >= 0 {
		return processes[at], nil
	}
	return nil, notFound("no command with pid %d is running", s.Process.PID)
}

type listedCommand struct {
	PID    uint32  `json:"pid"`
	Config command `json:"config"`
}

type commandList struct {
	Processes []listedCommand `json:"processes,omitempty"`
}

func (e *endpoint) listCommands(ctx context.Context, _ *empty) (*commandList, error) {
	processes, err := e.processes(ctx)
	list := &commandList{}
	for _, p := range processes {
		config := command{Envs: p.GetEnv(), Cwd: p.GetWorkdir()}
		if words := p.GetCommand(); len(words) > 0 {
			config.Cmd, config.Args = words[0], words[1:]
		}
		list.Processes = append(list.Processes, listedCommand{p.GetPid(), config})
	}
	return list, err
}

// input has one of its fields. A command has only one input, which is its terminal if it has that.
type input struct {
	Input struct {
		Stdin []byte `json:"stdin"`
		PTY   []byte `json:"pty"`
	} `json:"input"`
}

type inputRequest struct {
	selection
	input
}

func (e *endpoint) sendInput(ctx context.Context, request *inputRequest) (*empty, error) {
	process, err := e.selected(ctx, request.selection)
	if err != nil {
		return nil, err
	}
	return &empty{}, e.write(ctx, process, request.input)
}

func (e *endpoint) write(ctx context.Context, process *pb.Process, in input) error {
	for data := range slices.Chunk(slices.Concat(in.Input.Stdin, in.Input.PTY), api.MaxChunkBytes) {
		if _, err := e.fleet.Guest.WriteStdin(ctx, &pb.WriteStdinRequest{Session: visitOf(ctx).sandbox, Process: process.GetId(), Data: data, Append: true}); err != nil {
			return err
		}
	}
	return nil
}

// inputEvent has one of its fields.
type inputEvent struct {
	Start     *selection `json:"start"`
	Data      *input     `json:"data"`
	Keepalive *empty     `json:"keepalive"`
}

func (e *endpoint) streamInput(ctx context.Context, stream *connect.ClientStream[inputEvent]) (err error) {
	var process *pb.Process
	for err == nil && stream.Receive() {
		switch event := stream.Msg(); {
		case event.Start != nil:
			process, err = e.selected(ctx, *event.Start)
		case process == nil:
			err = invalid("a stream of input must begin by naming its command")
		case event.Data != nil:
			err = e.write(ctx, process, *event.Data)
		}
	}
	if err != nil {
		return err
	}
	return stream.Err()
}

func (e *endpoint) closeStdin(ctx context.Context, request *selection) (*empty, error) {
	process, err := e.selected(ctx, *request)
	if err == nil {
		_, err = e.fleet.Guest.WriteStdin(ctx, &pb.WriteStdinRequest{Session: visitOf(ctx).sandbox, Process: process.GetId(), Append: true, Close: true})
	}
	return &empty{}, err
}

var signals = map[string]syscall.Signal{"SIGNAL_SIGTERM": syscall.SIGTERM, "SIGNAL_SIGKILL": syscall.SIGKILL}

type signalRequest struct {
	selection
	Signal string `json:"signal"`
}

func (e *endpoint) sendSignal(ctx context.Context, request *signalRequest) (*empty, error) {
	signal, known := signals[request.Signal]
	if !known {
		return nil, invalid("the signal is SIGNAL_SIGTERM or SIGNAL_SIGKILL, not %.32q", request.Signal)
	}
	process, err := e.selected(ctx, request.selection)
	if err == nil {
		_, err = e.fleet.Guest.SignalProcess(ctx, &pb.SignalProcessRequest{Session: visitOf(ctx).sandbox, Process: process.GetId(), Signal: uint32(signal)})
	}
	return &empty{}, err
}

type resizeRequest struct {
	selection
	PTY terminal `json:"pty"`
}

func (e *endpoint) resize(ctx context.Context, request *resizeRequest) (*empty, error) {
	process, err := e.selected(ctx, request.selection)
	if err == nil {
		_, err = e.fleet.Guest.ResizeTerminal(ctx, &pb.ResizeTerminalRequest{Session: visitOf(ctx).sandbox, Process: process.GetId(), Terminal: request.PTY.size()})
	}
	return &empty{}, err
}
