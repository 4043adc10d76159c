package service

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// maxSignal is Linux's SIGRTMAX.
const maxSignal = 64

// process is a command that was asked for, whether or not it could start.
type process struct {
	id       string
	stdin    bool
	terminal bool
	output   *output
	// listed is what a list says of how it was started.
	listed guestproto.Process
	// child and input are nil if the command did not start.
	child *child
	input *input
}

// startProcess reports a failure as a shell does, by a message and an exit code.
func startProcess(spec guestproto.Process, b *binding, accounts accounts, reaper *reaper) *process {
	p := &process{id: spec.ID, stdin: spec.Stdin, terminal: spec.Terminal != nil, output: newOutput(), listed: shortened(spec)}
	if spec.DropUnread {
		p.output.allowDrops()
	}
	command, err := resolveCommand(spec, b, accounts)
	if err == nil {
		err = p.launch(spec, command, reaper)
	}
	if err == nil {
		return p
	}
	if p.terminal {
		p.output.append(false, fmt.Appendf(nil, "bulkhead: %v\r\n", err))
	} else {
		p.output.append(true, fmt.Appendf(nil, "bulkhead: %v\n", err))
	}
	if errors.Is(err, errNotFound) {
		p.output.finish(exitNotFound)
	} else {
		p.output.finish(exitCannotRun)
	}
	return p
}

func (p *process) launch(spec guestproto.Process, c command, reaper *reaper) error {
	streams, err := openStdio(spec, c.account)
	if err != nil {
		return fmt.Errorf("cannot open the standard streams of %q: %w", c.argv[0], err)
	}
	if p.child, err = reaper.start(c.path, c.argv, streams.procAttr(c, p.terminal)); err != nil {
		streams.close()
		return c.explainExec(err)
	}
	// We keep the child's end of a terminal open until it exits. Otherwise reading would fail while a
	// child has closed its streams, though it can still open /dev/tty.
	if !p.terminal {
		streams.closeTheirs()
		if !p.stdin {
			closeFiles(streams.stdin)
		}
	}
	p.input = newInput(streams.stdin, p.terminal)
	go p.supervise(streams)
	if spec.Timeout > 0 {
		go p.killAfter(spec.Timeout)
	}
	return nil
}

func (p *process) pid() uint32 {
	if p.child == nil {
		return 0
	}
	return uint32(p.child.pid)
}

// killAfter counts in short steps. The guest's clocks run on through a pause, which so costs one step at most.
func (p *process) killAfter(timeout time.Duration) {
	for left := timeout; left > 0; left -= time.Second {
		select {
		case <-time.After(min(left, time.Second)):
		case <-p.child.exited:
			return
		}
	}
	_ = p.child.signal(syscall.SIGKILL) // It fails only if the group is gone.
}

// supervise publishes the exit code after the last of the child's own output. That is all in the pipes
// when the child is reaped, so there is no need to wait for them to close, which a grandchild may prevent.
func (p *process) supervise(streams *stdio) {
	sources := []*os.File{streams.stdout}
	if streams.stderr != nil {
		sources = append(sources, streams.stderr)
	}
	var pumps sync.WaitGroup
	for _, source := range sources {
		pumps.Go(func() { p.pump(source, source == streams.stderr) })
	}

	<-p.child.exited
	p.output.markExited()
	for _, source := range sources {
		_ = source.SetReadDeadline(past)
	}
	pumps.Wait()
	closeFiles(streams.stdin)
	streams.closeTheirs()
	p.output.finish(p.child.exitCode)

	for _, source := range sources {
		go discard(source)
	}
}

func (p *process) pump(source *os.File, stderr bool) {
	buffer := make([]byte, pageBytes)
	for p.output.awaitRoom() {
		n, err := source.Read(buffer)
		p.output.append(stderr, buffer[:n])
		if err != nil {
			break
		}
	}
	readBuffered(source, buffer, func(data []byte) { p.output.append(stderr, data) })
}

// discard reads on for the sake of grandchildren, whom a closed pipe would kill and a full one block.
func discard(source *os.File) {
	defer source.Close()
	_ = source.SetReadDeadline(time.Time{})
	_, _ = io.Copy(io.Discard, source)
}

func attach(c *call, p *process) error {
	c.watch()
	defer p.output.addReader()()
	for offset := c.Offset; ; {
		output, exitCode, err := p.output.next(c.ctx, offset)
		if err != nil || exitCode != nil {
			c.result.ExitCode = exitCode
			return err
		}
		if err := c.send(output.Frame()); err != nil {
			return err
		}
		offset = output.End()
	}
}

func wait(c *call, p *process) (err error) {
	c.watch()
	c.result.ExitCode, err = p.output.wait(c.ctx)
	return err
}

func writeStdin(c *call, p *process) error {
	data, err := io.ReadAll(io.LimitReader(c, guestproto.MaxStdinBytes+1))
	switch {
	case err != nil:
		return err
	case len(data) > guestproto.MaxStdinBytes:
		return guestproto.Errorf(guestproto.CodeLimit, "cannot write over %d bytes to stdin at once", guestproto.MaxStdinBytes)
	case p.output.usage().finished, !p.stdin && len(data) == 0:
		return nil
	case !p.stdin:
		return invalid("cannot write to process %q: it was started without stdin", p.id)
	}
	c.watch()
	return p.input.write(c.ctx, c.Offset, data, c.Close)
}

func sendSignal(c *call, p *process) error {
	if c.Signal < 1 || c.Signal > maxSignal {
		return invalid("cannot send signal %d: the numbers go from 1 to %d", c.Signal, maxSignal)
	}
	if p.child == nil {
		return nil
	}
	if err := p.child.signal(syscall.Signal(c.Signal)); err != nil {
		return fmt.Errorf("cannot signal process %q: %w", p.id, err)
	}
	return nil
}

func resize(c *call, p *process) error {
	if !p.terminal {
		return invalid("cannot resize process %q: it was started without a terminal", p.id)
	}
	if p.input == nil {
		return nil
	}
	if err := setSize(p.input.file, c.Size); err != nil && !errors.Is(err, os.ErrClosed) {
		return fmt.Errorf("cannot resize the terminal of process %q: %w", p.id, err)
	}
	return nil
}
