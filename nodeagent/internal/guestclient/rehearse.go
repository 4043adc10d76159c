package guestclient

import (
	"context"
	"fmt"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// rehearsals allows for an emulator whose cache of translated code fills up, and is emptied, in the course of one.
const rehearsals = 3

// Rehearse takes a guest that is not bound through the steps of a start, so that the real one is quick.
// It binds nothing and leaves only empty files and directories, and the only program that it runs is the guest's service, which exits at once.
func (c *Client) Rehearse(ctx context.Context) (err error) {
	for round := 0; round < rehearsals && err == nil; round++ {
		err = c.rehearse(ctx, fmt.Sprint("bulkhead-rehearsal-", round))
	}
	return err
}

func (c *Client) rehearse(ctx context.Context, id string) error {
	if err := c.SetClock(ctx, time.Now()); err != nil {
		return err
	}
	binding := Binding{Hostname: "rehearsal", Env: guestproto.TrustEnv(), CA: []byte("rehearsal")}
	if err := c.do(ctx, guestproto.Request{Op: guestproto.OpRehearse, Binding: binding}); err != nil {
		return err
	}
	process := Process{ID: id, Argv: []string{"/proc/self/exe"}, Env: binding.Env}
	if err := c.Start(ctx, process); err != nil {
		return err
	}
	_, err := c.Attach(ctx, process.ID, 0, func(Output) error { return nil })
	return err
}
