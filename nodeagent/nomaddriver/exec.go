package nomaddriver

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"syscall"
	"time"

	"google.golang.org/grpc"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

const (
	// windowPatience is how long a command on a terminal waits to be told its size.
	windowPatience = 500 * time.Millisecond
	signalTimeout  = 5 * time.Second
	// maxRunBytes is how much of each output of a script check is kept.
	maxRunBytes = 64 << 10
)

// process is a command in a session, beside its own.
type process struct {
	servers *link
	request *pb.StartProcessRequest
}

func (d *driver) newProcess(taskID string, command []string) (*process, error) {
	t, err := d.task(taskID)
	if err != nil {
		return nil, err
	}
	servers, err := d.node.connect()
	return &process{servers, &pb.StartProcessRequest{Session: t.session, Process: rand.Text(), Command: command}}, err
}

// attend follows a process to its exit. If it cannot, it sends it the parting signal.
func (d *driver) attend(ctx context.Context, p *process, options api.AttachOptions, parting syscall.Signal) (*plugpb.Exit, error) {
	code, err := p.servers.Attach(ctx, p.request.GetSession(), p.request.GetProcess(), options)
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), signalTimeout)
		defer cancel()
		_ = d.signalProcess(ctx, p.request.GetSession(), p.request.GetProcess(), parting) // It may be gone, or its session.
		return nil, err
	}
	return &plugpb.Exit{Code: int32(code)}, nil
}

// exec serves `nomad alloc exec`.
func (d *driver) exec(stream grpc.BidiStreamingServer[plugpb.ExecInput, plugpb.ExecOutput]) error {
	ctx := stream.Context()
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	if first.GetSetup() == nil {
		return errors.New("an exec must begin with its command")
	}
	p, err := d.newProcess(first.GetSetup().GetId(), first.GetSetup().GetCommand())
	if err != nil {
		return err
	}
	inputs := make(chan *plugpb.ExecInput)
	go receiveInputs(stream, inputs)

	var early *plugpb.ExecInput
	if p.request.Stdin = true; first.GetSetup().GetTerminal() {
		select {
		case early = <-inputs:
		case <-time.After(windowPatience):
		}
		p.request.Terminal, p.request.Env = sizeOf(early.GetWindow()), map[string]string{"TERM": "xterm"}
	}
	if _, err := p.servers.Guest.StartProcess(ctx, p.request); err != nil {
		return err
	}
	stdin, feed := io.Pipe()
	defer stdin.Close()
	go func() {
		defer feed.Close()
		p.pass(ctx, early, feed)
		for input := range inputs {
			p.pass(ctx, input, feed)
		}
	}()
	exit, err := d.attend(ctx, p, api.AttachOptions{
		Stdin:  stdin,
		Stdout: writerFunc(func(data []byte) error { return stream.Send(&plugpb.ExecOutput{Stdout: &plugpb.Chunk{Data: data}}) }),
		Stderr: writerFunc(func(data []byte) error { return stream.Send(&plugpb.ExecOutput{Stderr: &plugpb.Chunk{Data: data}}) }),
	}, syscall.SIGHUP)
	if err != nil {
		return err
	}
	return stream.Send(&plugpb.ExecOutput{Exited: true, Exit: exit})
}

// receiveInputs closes inputs when the stream ends.
func receiveInputs(stream grpc.BidiStreamingServer[plugpb.ExecInput, plugpb.ExecOutput], inputs chan<- *plugpb.ExecInput) {
	defer close(inputs)
	for {
		input, err := stream.Recv()
		if err != nil {
			return
		}
		select {
		case inputs <- input:
		case <-stream.Context().Done():
			return
		}
	}
}

// pass ignores failures, which mean that the process has ended or that its output will say why not.
func (p *process) pass(ctx context.Context, input *plugpb.ExecInput, stdin io.WriteCloser) {
	if input.GetWindow() != nil && p.request.GetTerminal() != nil {
		_, _ = p.servers.Guest.ResizeTerminal(ctx, &pb.ResizeTerminalRequest{Session: p.request.GetSession(), Process: p.request.GetProcess(), Terminal: sizeOf(input.GetWindow())})
	}
	if data := input.GetStdin().GetData(); len(data) > 0 {
		_, _ = stdin.Write(data)
	}
	if input.GetStdin().GetClosed() {
		_ = stdin.Close()
	}
}

func sizeOf(window *plugpb.ExecInput_Window) *pb.TerminalSize {
	if window.GetRows() <= 0 || window.GetColumns() <= 0 {
		return &pb.TerminalSize{Rows: 24, Columns: 80}
	}
	return &pb.TerminalSize{Rows: uint32(window.GetRows()), Columns: uint32(window.GetColumns())}
}

// run serves script checks and a template's change_script.
func (d *driver) run(ctx context.Context, request *plugpb.RunRequest) (*plugpb.RunReply, error) {
	p, err := d.newProcess(request.GetId(), request.GetCommand())
	if err != nil {
		return nil, err
	}
	if timeout := request.GetTimeout().AsDuration(); timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	if _, err := p.servers.Guest.StartProcess(ctx, p.request); err != nil {
		return nil, err
	}
	reply := &plugpb.RunReply{}
	reply.Exit, err = d.attend(ctx, p, api.AttachOptions{Stdout: keepStart(&reply.Stdout), Stderr: keepStart(&reply.Stderr)}, syscall.SIGKILL)
	return reply, err
}

func keepStart(kept *[]byte) io.Writer {
	return writerFunc(func(data []byte) error {
		*kept = append(*kept, data[:min(len(data), maxRunBytes-len(*kept))]...)
		return nil
	})
}

type writerFunc func([]byte) error

func (write writerFunc) Write(data []byte) (int, error) {
	if err := write(data); err != nil {
		return 0, err
	}
	return len(data), nil
}
