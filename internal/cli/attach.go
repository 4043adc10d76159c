package cli

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// streamFlags are the flags that run and exec share.
type streamFlags struct{ interactive, tty, noStdin bool }

func (f *streamFlags) addTo(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&f.interactive, "interactive", "i", false, "forward stdin even if it is no pipe or file")
	cmd.Flags().BoolVarP(&f.tty, "tty", "t", false, "run the command on a terminal; implies -i")
	cmd.Flags().BoolVarP(&f.noStdin, "no-stdin", "n", false, "never read stdin")
}

// streams is how a process in a guest is connected to this one.
type streams struct {
	stdin    bool
	terminal *pb.TerminalSize
}

// chooseStreams also sets a.terminal, so it comes before anything that prints from another goroutine.
func (a *app) chooseStreams(f streamFlags) streams {
	s := streams{stdin: !f.noStdin && (f.interactive || f.tty || a.stdinIsRedirected())}
	if f.tty {
		s.terminal = a.terminalSize()
		if s.stdin && a.stdinIsTerminal() {
			a.terminal = &terminal{fd: int(a.stdin.Fd())}
		}
	}
	return s
}

// attach connects a process that has started to this one until it exits or ctx ends.
func (a *app) attach(ctx context.Context, session, process string, s streams) (exitCode int, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if a.terminal != nil {
		defer a.terminal.close()
		if err := a.terminal.setRaw(true); err != nil {
			return api.NoExitCode, err
		}
	}
	if s.terminal != nil {
		go a.followWindow(ctx, session, process, s.terminal)
	}
	options := a.attachOptions(session)
	if s.stdin {
		options.Stdin = a.stdin
	}

	type result struct {
		exitCode int
		err      error
	}
	// Attach may be stuck in a write to a stdout that nobody reads, and leaving must not wait for that.
	done := make(chan result, 1)
	go func() {
		note, incomplete := options.OnDropped, false
		options.OnDropped = func(bytes uint64) { note(bytes); incomplete = true }
		exitCode, err := a.client.Attach(ctx, session, process, options)
		if err == nil && incomplete {
			exitCode, err = api.NoExitCode, fmt.Errorf("the command exited with %d, but some of its output was lost", exitCode)
		}
		done <- result{exitCode, err}
	}()
	select {
	case r := <-done:
		return r.exitCode, r.err
	case <-ctx.Done():
		return api.NoExitCode, context.Cause(ctx)
	}
}

// attachOptions sends a process's output to this one's, and what happens to it to stderr.
func (a *app) attachOptions(session string) api.AttachOptions {
	var wasPaused, hasParked bool
	options := api.AttachOptions{
		OnState: func(state string) {
			// A frozen guest cannot act on Ctrl-C, so for as long as it is paused the key is ours again.
			paused := state == api.SessionPaused
			if err := a.terminal.setRaw(!paused); err != nil {
				a.report(err)
			}
			if paused != wasPaused {
				wasPaused = paused
				a.noteState(session, paused)
			}
			if state == api.SessionParked && !hasParked {
				hasParked = true
				a.notef("session %s was idle and is parked; input, an exec or `bulkhead session wake %[1]s` wakes it", session)
			}
		},
		OnDropped: func(bytes uint64) { a.notef("%s of output dropped here", plural(bytes, "byte")) },
		OnReconnect: func(cause error) {
			a.notef("lost contact with session %s (%s); trying again for up to %s", session, causeOf(cause), api.DefaultReconnectFor)
		},
	}
	if a.json {
		options.OnEvent = func(event *pb.ProcessEvent) error { return a.printItem(event, nil) }
	} else {
		options.Stdout, options.Stderr = a.stdout, a.stderr
	}
	return options
}

func (a *app) noteState(session string, paused bool) {
	if paused {
		a.notef("session %s is paused; `bulkhead session show %[1]s` or `bulkhead hold list` says why", session)
	} else {
		a.notef("session %s is resumed", session)
	}
}

// followWindow keeps the process's terminal the size of the user's window, which may have changed already.
func (a *app) followWindow(ctx context.Context, session, process string, sent *pb.TerminalSize) {
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	defer signal.Stop(resized)
	for {
		if size := a.terminalSize(); !proto.Equal(size, sent) {
			// A wrong size is no reason to end the process, and the next change tries again.
			if _, err := a.client.Guest.ResizeTerminal(ctx, &pb.ResizeTerminalRequest{Session: session, Process: process, Terminal: size}); err == nil {
				sent = size
			}
		}
		select {
		case <-resized:
		case <-ctx.Done():
			return
		}
	}
}
