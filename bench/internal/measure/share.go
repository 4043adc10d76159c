package measure

import (
	"context"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

// Share has clients make so many calls between them, each as soon as its last has returned.
func Share(ctx context.Context, clients, calls int, call func(ctx context.Context, client int) error) error {
	var taken atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for client := range clients {
		group.Go(func() (err error) {
			for err == nil && taken.Add(1) <= int64(calls) {
				err = call(ctx, client)
			}
			return err
		})
	}
	return group.Wait()
}
