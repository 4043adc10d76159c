package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
)

// These only bound what is read and sent. The server has limits of its own.
const (
	maxCount           = 10_000
	maxInlineFileBytes = 256 << 10
)

// stopRequestGrace keeps a second interrupt from overtaking the stop that the first one asked for.
// timeout(1), for one, sends its signal twice.
const stopRequestGrace = time.Second

type runFlags struct {
	streamFlags
	spec           *pb.SessionSpec
	files          []string
	entrypoint     string
	idempotencyKey string
	count          int
	detach         bool
}

func (a *app) runCommand() *cobra.Command {
	f := runFlags{spec: &pb.SessionSpec{}}
	cmd := &cobra.Command{
		Use:   "run --pool TENANT/POOL [flags] [-- COMMAND...]",
		Short: "Run a command in a new session",
		Long: `Run a command in a new session, or the image's own if none is given.

Exits with the command's code, or 125 for a failure of Bulkhead's own. Stdin is forwarded
if it is a pipe or a file. An interrupt stops the session, and a second one leaves at once.`,
		Example: `  bulkhead run --pool demo/default -- echo hello
  bulkhead run --pool demo/default -t -- sh
  bulkhead run --pool acme/triage --user ana --param ticket=T-17 --file task.py:/work/task.py -- python3 /work/task.py
  ID=$(bulkhead run --pool demo/default -d -- sleep 600)`,
		Annotations: map[string]string{passesExitCode: "true"},
		PreRunE:     requires("pool"),
	}
	cmd.RunE = a.online(func(ctx context.Context, command []string) error {
		f.spec.Command = command
		if inherited := a.getenv("TRACEPARENT"); f.spec.Traceparent == "" && audit.TraceID(inherited) != "" {
			f.spec.Traceparent = inherited
		}
		if cmd.Flags().Changed("entrypoint") {
			f.spec.Entrypoint = []string{f.entrypoint}
		}
		return a.run(ctx, f)
	})
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.StringVar(&f.spec.Pool, "pool", "", "the `TENANT/POOL` to make the session from")
	flags.StringVar(&f.spec.Group, "group", "", "sessions of one pool and group may share cores")
	flags.StringVar(&f.spec.User, "user", "", "whom the agent acts for (not a Unix user)")
	flags.StringVar(&f.spec.Node, "node", "", "run only on this node")
	flags.Var((*pairs)(&f.spec.Params), "param", "a value for {KEY} in the paths of tools (repeatable)")
	flags.Var((*pairs)(&f.spec.Labels), "label", "a label to find the session by (repeatable)")
	flags.VarP((*pairs)(&f.spec.Env), "env", "e", "an environment variable (repeatable)")
	flags.StringVar(&f.spec.Traceparent, "traceparent", "", "the W3C traceparent for the session's audit events (default: $TRACEPARENT, if that is valid)")
	flags.StringArrayVar(&f.files, "file", nil, "write a small file before the command starts, as `LOCAL:GUEST` (repeatable); the whole request is at most 256KiB")
	flags.StringVar(&f.entrypoint, "entrypoint", "", "replace the image's entrypoint with this `program`; \"\" clears it")
	flags.StringVar(&f.idempotencyKey, "idempotency-key", "", "a repeat with the same `key` gets the first run's sessions")
	flags.IntVar(&f.count, "count", 1, "with -d, create `N` sessions, all or none; at most 10000")
	flags.BoolVarP(&f.detach, "detach", "d", false, "print the session's id and return")
	f.addTo(cmd)
	return cmd
}

func (a *app) run(ctx context.Context, f runFlags) error {
	switch {
	case f.count < 1 || f.count > maxCount:
		return usagef("--count must be between 1 and %d", maxCount)
	case f.count > 1 && !f.detach:
		return usagef("--count needs -d")
	}
	for _, mapping := range f.files {
		file, err := readInlineFile(mapping)
		if err != nil {
			return err
		}
		f.spec.Files = append(f.spec.Files, file)
	}
	// Nobody will feed a detached session from our pipe, so its stdin stays open only on request.
	f.noStdin = f.noStdin || f.detach && !f.interactive && !f.tty
	s := a.chooseStreams(f.streamFlags)
	f.spec.Stdin, f.spec.Terminal = s.stdin, s.terminal
	request := &pb.CreateSessionsRequest{Sessions: slices.Repeat([]*pb.SessionSpec{f.spec}, f.count), IdempotencyKey: f.idempotencyKey}
	if f.detach {
		return a.runDetached(ctx, request)
	}
	return a.runAttached(ctx, request, s)
}

func readInlineFile(mapping string) (*pb.File, error) {
	local, guest, found := strings.Cut(mapping, ":/")
	if !found || local == "" || guest == "" || strings.HasSuffix(guest, "/") {
		return nil, usagef("cannot use --file %q: write it as LOCAL:/PATH/OF/FILE/IN/GUEST", mapping)
	}
	info, err := os.Stat(local)
	if err != nil {
		return nil, fmt.Errorf("cannot read --file: %w", err)
	}
	file := &pb.File{Path: "/" + guest}
	if info.Mode().IsRegular() {
		file.Mode = uint32(info.Mode().Perm())
	}
	if file.Content, err = readFile(local, maxInlineFileBytes); err != nil {
		return nil, fmt.Errorf("cannot read --file: %w; `bulkhead session cp` copies directories and large files", err)
	}
	return file, nil
}

func (a *app) runDetached(ctx context.Context, request *pb.CreateSessionsRequest) error {
	response, err := a.client.Sessions.CreateSessions(ctx, request)
	if err != nil {
		return err
	}
	for _, session := range response.Sessions {
		if err := a.printItem(session, func(p *page) { p.linef("%s", session.Id) }); err != nil {
			return err
		}
	}
	return nil
}

func (a *app) runAttached(ctx context.Context, request *pb.CreateSessionsRequest, s streams) error {
	// The first interrupt does not end ctx: a session that is being created must be seen, to be stopped.
	ctx, leave := context.WithCancelCause(ctx)
	defer leave(nil)
	interrupted, interrupt := context.WithCancelCause(context.Background())
	defer interrupt(nil)
	stopRequested := make(chan struct{})
	defer onInterrupt(func(sig syscall.Signal) {
		if interrupted.Err() == nil {
			interrupt(statusOf(sig))
			return
		}
		select {
		case <-stopRequested:
		case <-time.After(stopRequestGrace):
		}
		leave(statusOf(sig))
	})()

	response, err := a.client.Sessions.CreateSessions(ctx, request)
	if err != nil {
		return causeOr(ctx, err)
	}
	if len(response.Sessions) != 1 {
		return fmt.Errorf("cannot run: the server made %d sessions instead of one", len(response.Sessions))
	}
	id := response.Sessions[0].Id
	defer context.AfterFunc(interrupted, func() {
		a.notef("stopping session %s; interrupt again to leave without waiting", id)
		a.requestStop(ctx, id)
		close(stopRequested)
	})()

	exitCode, err := a.followMain(ctx, response.Sessions[0], s)
	switch {
	case err == nil:
		return exitStatus(exitCode)
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, api.ErrLostContact):
		a.report(err)
		return fmt.Errorf("session %s may still be running; follow it with `bulkhead session logs -f %[1]s`", id)
	}
	// Nobody is left to take the session's output or to give it input.
	a.requestStop(ctx, id)
	if errors.Is(err, syscall.EPIPE) {
		return statusOf(syscall.SIGPIPE)
	}
	return causeOr(interrupted, err)
}

func (a *app) followMain(ctx context.Context, session *pb.Session, s streams) (exitCode int, err error) {
	// Until the command runs, the terminal stays as it is, so that Ctrl-C ends the wait.
	held := false
	session, err = a.await(ctx, session, func(session *pb.Session) bool {
		wasHeld := held
		held = session.State == api.SessionPaused && session.StartedAt == nil
		if held != wasHeld && session.State != api.SessionStopping {
			a.noteState(session.Id, held)
		}
		return !held && !isOnItsWay(session)
	})
	if err != nil {
		return api.NoExitCode, err
	}
	return a.attach(ctx, session.Id, api.MainProcess, s)
}

func (a *app) requestStop(ctx context.Context, id string) {
	_, err := a.client.Sessions.StopSession(ctx, &pb.StopSessionRequest{Id: id})
	if err != nil && ctx.Err() == nil && connect.CodeOf(err) != connect.CodeNotFound {
		a.notef("cannot stop session %s: %s; try `bulkhead session stop %[1]s`", id, causeOf(err))
	}
}
