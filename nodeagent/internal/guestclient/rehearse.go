package guestclient

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// rehearsals allows for an emulator whose cache of translated code fills up, and is emptied, in the course of one.
const rehearsals = 3

// Rehearse takes a guest that is not bound through the steps of a start, so that the real one is quick.
// It binds nothing and leaves only the files that wait for a CA, and the only program that it runs is the guest's service, which exits at once.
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
	// The CA is as long as a real one, since a longer packet takes another way through the kernel.
	binding := Binding{Hostname: "rehearsal", Env: guestproto.TrustEnv(), Workdir: "/", CA: bytes.Repeat([]byte("rehearsal"), 80)}
	process := Process{ID: id, Argv: []string{"/proc/self/exe"}, Env: binding.Env}
	request := guestproto.Request{Op: guestproto.OpRehearse, Binding: binding, Process: process}
	_, err := c.run(ctx, request, func() {}, func(Output) error { return nil })
	return err
}
