package service

import (
	"bufio"
	"io"

	"github.com/bulkhead-fleet/bulkhead/internal/archive"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// upload sets no limit of its own: the session's disk is one.
func upload(c *call, b *binding) error {
	if err := archive.Unpack(c, b.resolve(c.Path), archive.Options{Owner: b.owner}); err != nil {
		return err
	}
	_, err := io.Copy(io.Discard, c) // tar(1) pads an archive beyond its end.
	return err
}

func download(c *call, b *binding) error {
	c.watch()
	w := bufio.NewWriterSize(guestproto.DataWriter(c.send), guestproto.MaxDataBytes)
	if err := archive.Pack(w, b.resolve(c.Path)); err != nil {
		return err
	}
	return w.Flush()
}
