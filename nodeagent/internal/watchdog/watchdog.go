// Package watchdog freezes a node's VMs when the node agent's lease ends, whether the agent is cut
// off, hung or dead.
//
// It runs as a process of its own, and knows only what the agent last told it through a Client: when
// the lease ends, and which VMs may run on after that. It starts with the lease ended, sparing none.
// It never thaws; only the agent does, once Extend has returned.
package watchdog

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
)

// maxConnections leaves descriptors for freezing. The agent needs one.
const maxConnections = 16

// Config says which node to guard.
type Config struct {
	Socket string // in a directory that only root can write to, which is created if need be
	Tree   string // the name of the node's cgroup tree
	Log    zerolog.Logger
}

// Run guards the node until ctx ends. As nothing guards it from then on, Run then freezes every
// group, spared or not, before it removes its socket and returns.
func Run(ctx context.Context, config Config) error {
	socket, err := listen(config.Socket)
	if err != nil {
		return fmt.Errorf("cannot start the watchdog at %s: %w", config.Socket, err)
	}
	defer socket.unlock()
	tree, err := cgroup.Open(config.Tree)
	if err != nil {
		return errors.Join(fmt.Errorf("cannot start the watchdog: %w", err), socket.Close())
	}
	return serve(ctx, socket, treeGroups{tree}, config.Log)
}

type treeGroups struct{ *cgroup.Tree }

func (t treeGroups) Freeze(ctx context.Context, id string) error { return t.Group(id).Freeze(ctx) }

func serve(ctx context.Context, listener net.Listener, groups groups, log zerolog.Logger) error {
	journal := newJournal(log)
	defer journal.close()
	guard := newGuard(groups, journal)

	var server sync.WaitGroup
	defer server.Wait()
	defer listener.Close()
	server.Go(func() { accept(ctx, listener, guard) })

	guard.run(ctx)
	if err := guard.stop(); err != nil {
		return fmt.Errorf("cannot freeze every VM before stopping: %w", err)
	}
	journal.note("stopping; every VM is frozen")
	return nil
}

// accept returns when the listener is closed and ctx has ended.
func accept(ctx context.Context, listener net.Listener, guard *guard) {
	var connections sync.WaitGroup
	defer connections.Wait()
	slots := make(chan struct{}, maxConnections)
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			guard.journal.fault(err)
			time.Sleep(sweepEvery)
			continue
		}
		select {
		case slots <- struct{}{}:
			connections.Go(func() {
				defer func() { <-slots }()
				answer(ctx, conn, guard)
			})
		default:
			guard.journal.fault(fmt.Errorf("cannot serve more than %d connections", maxConnections))
			_ = conn.Close()
		}
	}
}

func answer(ctx context.Context, conn net.Conn, guard *guard) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if !fromOwnUser(conn) {
		return
	}
	channel := newChannel(conn)
	for {
		var req request
		err := channel.receive(&req)
		malformed := errors.As(err, new(malformedError))
		switch {
		case malformed:
		case err != nil, hungUp(conn):
			return
		case req.Version != protocolVersion:
			err = fmt.Errorf("it speaks protocol %d, not %d", protocolVersion, req.Version)
		default:
			err = guard.extend(req.Until, req.Spare...)
		}
		response := reply{Version: protocolVersion}
		if err != nil {
			response.Refusal = err.Error()
		}
		if channel.send(response) != nil || malformed {
			return
		}
	}
}
