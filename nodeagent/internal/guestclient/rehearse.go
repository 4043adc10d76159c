package guestclient

import (
	"context"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// Rehearse takes a guest that is not bound through the steps of a start, so that the real one is quick.
// It binds nothing and leaves no file, and the only program that it runs is the guest's service, which exits at once.
func (c *Client) Rehearse(ctx context.Context) error {
	if err := c.SetClock(ctx, time.Now()); err != nil {
		return err
	}
	binding := Binding{Hostname: "rehearsal", Env: guestproto.TrustEnv(), CA: []byte("rehearsal")}
	if err := c.do(ctx, guestproto.Request{Op: guestproto.OpRehearse, Binding: binding}); err != nil {
		return err
	}
	process := Process{ID: "bulkhead-rehearsal", Argv: []string{"/proc/self/exe"}, Env: binding.Env}
	if err := c.Start(ctx, process); err != nil {
		return err
	}
	_, err := c.Attach(ctx, process.ID, 0, func(Output) error { return nil })
	return err
}
