package guestclient

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// Start starts a process, unless the guest knows its id already. A command that is missing or cannot
// run is no error: it is a process that has said why and exited 127 or 126, and whose pid is zero.
func (c *Client) Start(ctx context.Context, process Process) (pid uint32, err error) {
	call := c.newCall(ctx)
	defer call.close()
	if err := c.open(call, guestproto.Request{Op: guestproto.OpStart, Process: process}); err != nil {
		return 0, err
	}
	if err := call.finish(); err != nil {
		return 0, err
	}
	return call.result.PID, nil
}

// ListProcesses returns those that run, oldest first, without the main one.
func (c *Client) ListProcesses(ctx context.Context) ([]Running, error) {
	return getAtMost[Running](ctx, c, guestproto.Request{Op: guestproto.OpListProcesses}, nil, guestproto.MaxProcesses)
}

// Attach hands emit a process's output from offset on, and then returns its exit code, which is 128
// plus the signal if one ended it. Offsets only grow; a jump is output that the guest no longer has.
// Emit may keep the data, and its error ends the call.
func (c *Client) Attach(ctx context.Context, id string, offset uint64, emit func(Output) error) (exitCode int, err error) {
	call := c.newCall(ctx)
	defer call.close()
	if err := c.open(call, guestproto.Request{Op: guestproto.OpAttach, ID: id, Offset: offset}); err != nil {
		return 0, err
	}
	return call.follow(offset, emit)
}

// Run applies a session's binding, unless the guest has one, and is then Start and Attach in the same call.
// It calls started before any emit.
func (c *Client) Run(ctx context.Context, binding Binding, process Process, offset uint64, started func(), emit func(Output) error) (exitCode int, err error) {
	return c.run(ctx, guestproto.Request{Op: guestproto.OpRun, Binding: binding, Process: process, Offset: offset}, started, emit)
}

func (c *Client) run(ctx context.Context, request guestproto.Request, started func(), emit func(Output) error) (exitCode int, err error) {
	call := c.newCall(ctx)
	defer call.close()
	if err := c.open(call, request); err != nil {
		return 0, err
	}
	if err := call.awaitReady(); err != nil {
		return 0, err
	}
	started()
	return call.follow(request.Offset, emit)
}

func (c *call) follow(offset uint64, emit func(Output) error) (exitCode int, err error) {
	err = c.receiveAll(func(frame guestproto.Frame) error {
		output, err := frame.Output()
		if err != nil {
			return broken(err)
		}
		if output.Offset < offset {
			return broken(fmt.Errorf("output went back from offset %d to %d", offset, output.Offset))
		}
		offset = output.End()
		return emit(output)
	})
	if err != nil {
		return 0, err
	}
	return c.exitCode()
}

// Wait returns a process's exit code. It takes no output, so a process that writes much does not exit
// until someone attaches.
func (c *Client) Wait(ctx context.Context, id string) (int, error) {
	call := c.newCall(ctx)
	defer call.close()
	if err := c.open(call, guestproto.Request{Op: guestproto.OpWait, ID: id}); err != nil {
		return 0, err
	}
	if err := call.finish(); err != nil {
		return 0, err
	}
	return call.exitCode()
}

func (c *call) exitCode() (int, error) {
	if c.result.ExitCode == nil {
		return 0, broken(errors.New("the result has no exit code"))
	}
	return int(*c.result.ExitCode), nil
}

// AtEnd is the offset of input that follows all earlier input.
const AtEnd = guestproto.AtEnd

// WriteStdin returns once the process's input has taken data, which begins at offset. Bytes that are
// repeated are written once, and a gap is refused. Input that the process can no longer read is
// discarded. On a terminal, closeAfter types the end-of-file character.
func (c *Client) WriteStdin(ctx context.Context, id string, offset uint64, data []byte, closeAfter bool) error {
	for {
		n := min(len(data), guestproto.MaxStdinBytes)
		last := n == len(data)
		request := guestproto.Request{Op: guestproto.OpWriteStdin, ID: id, Offset: offset, Close: closeAfter && last}
		if err := c.put(ctx, request, bytes.NewReader(data[:n])); err != nil || last {
			return err
		}
		if data = data[n:]; offset != AtEnd {
			offset += uint64(n)
		}
	}
}

// Signal sends a signal to a process's group. It does nothing once the process has exited.
func (c *Client) Signal(ctx context.Context, id string, signal int) error {
	return c.do(ctx, guestproto.Request{Op: guestproto.OpSignal, ID: id, Signal: signal})
}

// Resize changes the size of a process's terminal.
func (c *Client) Resize(ctx context.Context, id string, size Size) error {
	return c.do(ctx, guestproto.Request{Op: guestproto.OpResize, ID: id, Size: size})
}
