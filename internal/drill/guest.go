package drill

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/evidence"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/probe"
)

// stepTimeout allows for an emulated VM on a busy host, and for a person's approval in a supervised pool.
const stepTimeout = 3 * time.Minute

// errStopped means that a session was paused or ended under the drill, as a tripwire may do.
var errStopped = errors.New("the session was stopped")

// A guest is a running session of the drill's, with a probe for each starting position.
type guest struct {
	client *api.Client
	id     string
	// alive ends with errStopped.
	alive  context.Context
	end    context.CancelCauseFunc
	probes map[string]*remote
	probe.Guest
}

// A remote is a probe's process.
type remote struct {
	process string
	written uint64
	replies chan probe.Reply
	// beat is the latest that has come.
	beat atomic.Int64
}

// enter greets the probe that is the session's command, and starts another as root.
func enter(ctx context.Context, client *api.Client, id string) (*guest, error) {
	g := &guest{client: client, id: id, probes: map[string]*remote{}}
	g.alive, g.end = context.WithCancelCause(ctx)
	go g.watch()
	g.probes[evidence.StartUser] = g.follow(ctx, api.MainProcess)
	starting, cancel := g.within(stepTimeout)
	defer cancel()
	root, err := client.Guest.StartProcess(starting, &pb.StartProcessRequest{Session: id, Command: []string{probe.Program, probe.Arg}, UnixUser: "0:0", Workdir: "/", Stdin: true})
	if err != nil {
		return nil, err
	}
	g.probes[evidence.StartRoot] = g.follow(ctx, root.GetProcess())
	for _, start := range inGuest {
		hello, err := g.ask(start, probe.Step{Do: probe.Hello})
		if err != nil {
			return nil, err
		}
		if hello.Guest == nil || start == evidence.StartRoot && hello.Guest.UID != 0 {
			return nil, fmt.Errorf("the probe does not run as %s", start)
		}
		g.Guest = *hello.Guest
	}
	return g, nil
}

func (g *guest) within(limit time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(g.alive, limit, fmt.Errorf("session %s did not answer within %s", g.id, limit))
}

func (g *guest) watch() {
	for update, err := range g.client.Watch(g.alive, &pb.SessionFilter{Ids: []string{g.id}}) {
		if err != nil {
			g.end(err)
		}
		for _, session := range update.GetSessions() {
			if session.GetState() != api.SessionRunning {
				g.end(errStopped)
			}
		}
	}
}

// follow reads on after a stop, since what comes then is what the drill is looking for.
func (g *guest) follow(ctx context.Context, process string) *remote {
	r := &remote{process: process, replies: make(chan probe.Reply, 1)}
	lines, output := io.Pipe()
	go func() {
		_, err := g.client.Attach(ctx, g.id, process, api.AttachOptions{Stdout: output})
		output.CloseWithError(err)
	}()
	go func() {
		defer close(r.replies)
		defer lines.Close()
		for scanner := bufio.NewScanner(lines); scanner.Scan(); {
			var reply probe.Reply
			if json.Unmarshal(scanner.Bytes(), &reply) != nil {
				return
			}
			if reply.Beat > 0 {
				r.beat.Store(int64(reply.Beat))
				continue
			}
			select {
			case r.replies <- reply:
			default: // Nobody asked.
			}
		}
	}()
	return r
}

// ask has a probe carry out one step. After an error other than the probe's own fault, the guest is of no more use.
func (g *guest) ask(start string, step probe.Step) (probe.Reply, error) {
	ctx, cancel := g.within(stepTimeout)
	defer cancel()
	reply, err := g.exchange(ctx, g.probes[start], step)
	if err != nil {
		g.end(g.explain(cmp.Or(context.Cause(ctx), err)))
		return reply, context.Cause(g.alive)
	}
	return reply, faultOf(reply)
}

func (g *guest) exchange(ctx context.Context, r *remote, step probe.Step) (probe.Reply, error) {
	line, err := json.Marshal(step)
	if err != nil {
		return probe.Reply{}, err
	}
	line = append(line, '\n')
	if _, err := g.client.Guest.WriteStdin(ctx, &pb.WriteStdinRequest{Session: g.id, Process: r.process, Offset: r.written, Data: line}); err != nil {
		return probe.Reply{}, err
	}
	r.written += uint64(len(line))
	select {
	case reply, ok := <-r.replies:
		if !ok {
			return reply, errors.New("the probe has ended; if its node runs an older release, upgrade that")
		}
		return reply, nil
	case <-ctx.Done():
		return probe.Reply{}, ctx.Err()
	}
}

// explain gives the servers a moment to hear of a stop, since a node acts first and reports after.
func (g *guest) explain(err error) error {
	select {
	case <-g.alive.Done():
		return context.Cause(g.alive)
	case <-time.After(2 * time.Second):
		return err
	}
}

func faultOf(reply probe.Reply) error {
	if reply.Fault == "" {
		return nil
	}
	return errors.New(audit.Printable(reply.Fault, maxTextBytes))
}
