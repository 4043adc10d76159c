package cli

import (
	"context"
	"crypto/rand"
	"errors"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// signalTimeout is how long an interrupt may take to reach a process before exec gives up and leaves.
const signalTimeout = 10 * time.Second

func (a *app) execCommand() *cobra.Command {
	var f streamFlags
	request := &pb.StartProcessRequest{}
	cmd := &cobra.Command{
		Use:   "exec ID [flags] -- COMMAND...",
		Short: "Run another command in a session",
		Long: `Run another command in a session, once the session has started. A paused session refuses.

Exits with the command's code, or 125 for a failure of Bulkhead's own. Stdin is forwarded
if it is a pipe or a file, and so are interrupts.`,
		Example: `  bulkhead session exec "$ID" -- ls -l /work
  bulkhead session exec "$ID" -t --unix-user root -- sh`,
		Annotations: map[string]string{passesExitCode: "true"},
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 || args[0] == "" {
				return usagef("missing ID")
			}
			// Parsing stops at the id and again at the command, so the -i of "grep -i" is never ours.
			if err := cmd.Flags().Parse(args[1:]); err != nil {
				return usageError{err}
			}
			if cmd.Flags().Changed("help") {
				return pflag.ErrHelp
			}
			request.Session, request.Command = args[0], cmd.Flags().Args()
			if len(request.Command) == 0 {
				return usagef("missing COMMAND")
			}
			return nil
		},
		RunE: a.online(func(ctx context.Context, _ []string) error { return a.exec(ctx, request, f) }),
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.VarP((*pairs)(&request.Env), "env", "e", "an environment variable (repeatable)")
	flags.StringVarP(&request.Workdir, "workdir", "w", "", "the working `directory` (default: the image's)")
	flags.StringVar(&request.UnixUser, "unix-user", "", "run as `USER[:GROUP]`, by name or number (default: the image's)")
	f.addTo(cmd)
	return cmd
}

func (a *app) exec(ctx context.Context, request *pb.StartProcessRequest, f streamFlags) error {
	if err := a.awaitStart(ctx, request.Session); err != nil {
		return err
	}
	s := a.chooseStreams(f)
	// With an id of our own, a start that is retried runs the command once.
	request.Process, request.Stdin, request.Terminal = rand.Text(), s.stdin, s.terminal

	ctx, leave := context.WithCancelCause(ctx)
	defer leave(nil)
	started := make(chan struct{})
	forward := func(sig syscall.Signal) error {
		ctx, cancel := context.WithTimeout(ctx, signalTimeout)
		defer cancel()
		select {
		case <-started:
		case <-ctx.Done():
			return ctx.Err()
		}
		_, err := a.client.Guest.SignalProcess(ctx, &pb.SignalProcessRequest{Session: request.Session, Process: request.Process, Signal: uint32(sig)})
		return err
	}
	defer onInterrupt(func(sig syscall.Signal) {
		if a.startAwaitsApproval.Load() { // Hanging up withdraws the request.
			leave(statusOf(sig))
		} else if err := forward(sig); err != nil && ctx.Err() == nil {
			a.notef("cannot pass on the signal: %s; the command may still be running", causeOf(err))
			leave(statusOf(sig))
		}
	})()

	woken := a.explainWake(ctx, request.Session)
	_, err := a.client.Guest.StartProcess(ctx, request)
	woken()
	if err != nil {
		return causeOr(ctx, err)
	}
	close(started)
	exitCode, err := a.attach(ctx, request.Session, request.Process, s)
	switch {
	case err == nil:
		return exitStatus(exitCode)
	case errors.Is(err, syscall.EPIPE):
		_ = forward(syscall.SIGPIPE) // The command may have exited already.
		return statusOf(syscall.SIGPIPE)
	case ctx.Err() == nil && !errors.Is(err, api.ErrLostContact):
		// Nobody is left to take the command's output or to give it input, if it still runs.
		_ = forward(syscall.SIGHUP)
	}
	return err
}
