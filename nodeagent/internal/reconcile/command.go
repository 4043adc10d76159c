package reconcile

import (
	"cmp"
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"sync"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/spool"
)

// runCommand is the same for an adopted VM: the guest binds and starts only once.
func (w *worker) runCommand(ctx context.Context, recorded <-chan error) (exitCode int, err error) {
	if err := <-recorded; err != nil {
		return 0, err
	}
	crashpoint.Reach("create: recorded")
	if err := w.r.await(ctx, w.s.answers); err != nil {
		return 0, err
	}
	started := sync.OnceFunc(func() {
		crashpoint.Reach("create: started")
		w.r.update(func() {
			w.s.started = true
			w.r.announce()
		})
		w.log.Info().Str("isolation", w.run.GetIsolation()).Msg("running")
		w.r.record(w.assignment, audit.KindSession, "run", "with isolation "+w.run.GetIsolation())
	})
	var warn sync.Once
	keep := func(output guestclient.Output) error {
		w.s.writing.begin()
		defer w.s.writing.end()
		if err := w.output.Write(ctx, spool.Chunk{Offset: output.Offset, Stderr: output.Stderr, Data: output.Data}); err != nil {
			warn.Do(func() { w.note(err, "keep all of the output") })
		}
		return nil
	}
	err = w.callGuest(ctx, "run the command", func(ctx context.Context) (err error) {
		exitCode, err = w.machine.Guest().Run(ctx, w.binding(), w.mainProcess(), w.output.Offset(), started, keep)
		return err
	})
	return exitCode, err
}

// callGuest repeats a call until the guest has answered it, one way or the other.
func (w *worker) callGuest(ctx context.Context, action string, call func(context.Context) error) (refusal error) {
	err := lease.Retry(ctx, w.log, action, func(ctx context.Context) error {
		err := call(ctx)
		if _, refused := errors.AsType[*guestclient.Error](err); refused {
			refusal = fmt.Errorf("cannot %s: %w", action, err)
			return nil
		}
		return err
	})
	return cmp.Or(err, refusal)
}

func (w *worker) binding() guestclient.Binding {
	binding := guestclient.Binding{Hostname: w.assignment.GetSession(), Env: w.run.GetEnv(), User: w.run.GetUser(), Workdir: w.run.GetWorkdir()}
	if ca := w.run.GetCaCertificate(); ca != nil {
		binding.CA = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca})
	}
	for _, file := range w.assignment.GetSpec().GetFiles() {
		binding.Files = append(binding.Files, guestclient.File{Path: file.GetPath(), Content: file.GetContent(), Mode: cmp.Or(file.GetMode(), 0o644)})
	}
	return binding
}

func (w *worker) mainProcess() guestclient.Process {
	spec := w.assignment.GetSpec()
	process := guestclient.Process{ID: api.MainProcess, Argv: w.run.GetArgv(), Stdin: spec.GetStdin()}
	if size := spec.GetTerminal(); size != nil {
		process.Terminal = &guestclient.Size{Rows: uint16(size.GetRows()), Columns: uint16(size.GetColumns())}
	}
	return process
}
