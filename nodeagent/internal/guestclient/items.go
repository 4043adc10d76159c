package guestclient

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// itemWriter decodes the lines of JSON that are written to it, and emits those of each write together.
type itemWriter[T any] struct {
	emit    func([]T) error
	pending []byte
}

func (w *itemWriter[T]) Write(p []byte) (int, error) {
	w.pending = append(w.pending, p...)
	whole := bytes.LastIndexByte(w.pending, '\n') + 1
	var items []T
	for line := range bytes.Lines(w.pending[:whole]) {
		var item T
		if json.Unmarshal(line, &item) != nil {
			return 0, broken(errors.New("malformed item")) // The decoder's own error would quote the guest's bytes.
		}
		items = append(items, item)
	}
	if w.pending = w.pending[whole:]; len(w.pending) > guestproto.MaxItemBytes {
		return 0, broken(fmt.Errorf("an item is over the limit of %d bytes", guestproto.MaxItemBytes))
	}
	if len(items) == 0 {
		return len(p), nil
	}
	return len(p), w.emit(items)
}

// getItems makes a call that is answered with items.
func getItems[T any](ctx context.Context, c *Client, request guestproto.Request, data io.Reader, emit func([]T) error) error {
	items := &itemWriter[T]{emit: emit}
	err := c.get(ctx, request, data, items)
	if err == nil && len(items.pending) > 0 {
		return broken(errEndedEarly)
	}
	return err
}

// getAtMost collects the items of a call.
func getAtMost[T any](ctx context.Context, c *Client, request guestproto.Request, data io.Reader, limit int) (all []T, err error) {
	err = getItems(ctx, c, request, data, func(items []T) error {
		if all = append(all, items...); len(all) > limit {
			return broken(fmt.Errorf("the answer has over %d items", limit))
		}
		return nil
	})
	return all, err
}

func getOne[T any](ctx context.Context, c *Client, request guestproto.Request, data io.Reader) (item T, err error) {
	items, err := getAtMost[T](ctx, c, request, data, 1)
	if err != nil {
		return item, err
	}
	if len(items) == 0 {
		return item, broken(errEndedEarly)
	}
	return items[0], nil
}
