package e2b

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

const defaultKeepalive = 50 * time.Second

type commandEvent struct {
	Event event `json:"event"`
}

// event has one of its fields.
type event struct {
	Start     *startEvent `json:"start,omitempty"`
	Data      *dataEvent  `json:"data,omitempty"`
	End       *endEvent   `json:"end,omitempty"`
	Keepalive *empty      `json:"keepalive,omitempty"`
}

type startEvent struct {
	PID uint32 `json:"pid"`
}

// dataEvent has one of its fields.
type dataEvent struct {
	Stdout []byte `json:"stdout,omitempty"`
	Stderr []byte `json:"stderr,omitempty"`
	PTY    []byte `json:"pty,omitempty"`
}

type endEvent struct {
	ExitCode int    `json:"exitCode"`
	Exited   bool   `json:"exited"`
	Status   string `json:"status"`
	Error    string `json:"error,omitempty"`
}

func dataOf(output *pb.Output, terminal bool) *dataEvent {
	switch {
	case terminal:
		return &dataEvent{PTY: output.GetData()}
	case output.GetStderr():
		return &dataEvent{Stderr: output.GetData()}
	}
	return &dataEvent{Stdout: output.GetData()}
}

func endOf(exitCode int) *endEvent {
	end := &endEvent{ExitCode: exitCode, Exited: true, Status: fmt.Sprint("exit status ", exitCode)}
	if exitCode != 0 {
		end.Error = end.Status
	}
	return end
}

// follow sends a process's output and then its exit, and waits out a pause. With whole, no output may be
// missing. Otherwise it begins where the last reader left off, or with the oldest that the guest still has.
func (e *endpoint) follow(ctx context.Context, process *pb.Process, whole bool, stream *connect.ServerStream[commandEvent]) error {
	var sending sync.Mutex
	send := func(e event) error {
		sending.Lock()
		defer sending.Unlock()
		return stream.Send(&commandEvent{e})
	}
	if err := send(event{Start: &startEvent{process.GetPid()}}); err != nil {
		return err
	}
	stop := keepAlive(ctx, send)
	var next uint64
	exitCode, err := e.fleet.Attach(ctx, visitOf(ctx).sandbox, process.GetId(), api.AttachOptions{
		Offset: process.GetUnreadOffset(),
		OnEvent: func(received *pb.ProcessEvent) error {
			output := received.GetOutput()
			if output == nil {
				return nil
			}
			if (whole || next != 0) && output.GetOffset() != next {
				return transport.Errorf(connect.CodeDataLoss, "%d bytes of output were dropped, because they were not read in time", output.GetOffset()-next)
			}
			next = output.GetOffset() + uint64(len(output.GetData()))
			return send(event{Data: dataOf(output, process.GetTerminal())})
		},
	})
	if stop(); err != nil {
		return err
	}
	return send(event{End: endOf(exitCode)})
}

// keepAlive keeps proxies from closing the stream of a silent command, as often as the client asks.
func keepAlive(ctx context.Context, send func(event) error) (stop func()) {
	period := defaultKeepalive
	if asked, err := strconv.ParseUint(visitOf(ctx).header.Get("Keepalive-Ping-Interval"), 10, 16); err == nil && asked > 0 {
		period = time.Duration(asked) * time.Second
	}
	ctx, cancel := context.WithCancel(ctx)
	var pinging sync.WaitGroup
	pinging.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(period):
				_ = send(event{Keepalive: &empty{}}) // A client that has gone ends ctx.
			}
		}
	})
	return func() {
		cancel()
		pinging.Wait()
	}
}
