package guestclient

import (
	"context"
	"io"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// Path names a file. A relative Name starts at the binding's workdir, and "~" at the home of User,
// who owns whatever a call makes. That is the binding's user, if it is empty.
type Path struct{ Name, User string }

func (p Path) request(op guestproto.Op) guestproto.Request {
	return guestproto.Request{Op: op, Path: p.Name, User: p.User}
}

// ReadFile writes the content of a regular file, whose size is the guest's to choose.
func (c *Client) ReadFile(ctx context.Context, path Path, content io.Writer) error {
	return c.get(ctx, path.request(guestproto.OpReadFile), nil, content)
}

// WriteFile replaces a file once all of content has arrived, and makes any missing parents.
func (c *Client) WriteFile(ctx context.Context, path Path, content io.Reader) (FileInfo, error) {
	return getOne[FileInfo](ctx, c, path.request(guestproto.OpWriteFile), content)
}

// StatFile describes a file.
func (c *Client) StatFile(ctx context.Context, path Path) (FileInfo, error) {
	return getOne[FileInfo](ctx, c, path.request(guestproto.OpStatFile), nil)
}

// ListDirectory hands emit, in batches, what is up to depth levels below a directory.
func (c *Client) ListDirectory(ctx context.Context, path Path, depth uint32, emit func([]FileInfo) error) error {
	request := path.request(guestproto.OpListDirectory)
	request.Depth = depth
	return getItems(ctx, c, request, nil, emit)
}

// MakeDirectory also makes any missing parents. It refuses a directory that exists, with CodeExists.
func (c *Client) MakeDirectory(ctx context.Context, path Path) (FileInfo, error) {
	return getOne[FileInfo](ctx, c, path.request(guestproto.OpMakeDirectory), nil)
}

// MoveFile renames a file or directory, and makes any missing parents.
func (c *Client) MoveFile(ctx context.Context, path Path, destination string) (FileInfo, error) {
	request := path.request(guestproto.OpMoveFile)
	request.Destination = destination
	return getOne[FileInfo](ctx, c, request, nil)
}

// RemoveFile removes a file, or a directory with all that is in it, if there is one.
func (c *Client) RemoveFile(ctx context.Context, path Path) error {
	return c.do(ctx, path.request(guestproto.OpRemoveFile))
}
