package guestclient

import (
	"context"
	"io"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// Upload unpacks a tar archive with one top-level entry: into path if that is a directory, otherwise
// as path. A relative path starts at the binding's workdir, and the files belong to its user.
func (c *Client) Upload(ctx context.Context, path string, tar io.Reader) error {
	return c.put(ctx, guestproto.Request{Op: guestproto.OpUpload, Path: path}, tar)
}

// Download writes a file or directory as a tar archive, whose size and content are the guest's to choose.
func (c *Client) Download(ctx context.Context, path string, tar io.Writer) error {
	return c.get(ctx, guestproto.Request{Op: guestproto.OpDownload, Path: path}, nil, tar)
}

// get makes a call that is answered with data. Its request is followed by data too, unless that is nil.
func (c *Client) get(ctx context.Context, request guestproto.Request, data io.Reader, answer io.Writer) error {
	call := c.newCall(ctx)
	defer call.close()
	if err := c.open(call, request); err != nil {
		return err
	}
	if data != nil {
		if err := call.sendAll(data); err != nil {
			return err
		}
	}
	return call.receiveAll(func(frame guestproto.Frame) error {
		if frame.Kind != guestproto.KindData {
			return broken(frame.Kind.Unexpected())
		}
		_, err := answer.Write(frame.Payload)
		return err
	})
}

// put makes a call whose request is followed by data.
func (c *Client) put(ctx context.Context, request guestproto.Request, data io.Reader) error {
	call := c.newCall(ctx)
	defer call.close()
	if err := c.open(call, request); err != nil {
		return err
	}
	if err := call.sendAll(data); err != nil {
		return err
	}
	return call.finish()
}
