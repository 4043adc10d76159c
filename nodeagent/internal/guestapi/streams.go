package guestapi

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
)

// Upload hands the guest an archive as it arrives.
func (v *Service) Upload(ctx context.Context, stream *connect.ClientStream[pb.UploadRequest]) (*pb.UploadResponse, error) {
	first, archive, err := readStream(stream, (*pb.UploadRequest).GetData)
	if err != nil {
		return nil, err
	}
	return &pb.UploadResponse{}, v.callUnlessHeld(ctx, first.GetSession(), func(guest *guestclient.Client) error {
		return guest.Upload(ctx, first.GetPath(), archive)
	})
}

// Download sends the guest's archive as it comes.
func (v *Service) Download(ctx context.Context, request *pb.DownloadRequest, stream *connect.ServerStream[pb.DownloadResponse]) error {
	return v.callUnlessHeld(ctx, request.GetSession(), func(guest *guestclient.Client) error {
		return guest.Download(ctx, request.GetPath(), messageWriter(func(data []byte) error {
			return stream.Send(&pb.DownloadResponse{Data: data})
		}))
	})
}

// Forward ends when the guest's side closes, since a response cannot end before its request does.
func (v *Service) Forward(ctx context.Context, stream *connect.BidiStream[pb.ForwardRequest, pb.ForwardResponse]) error {
	first, err := stream.Receive()
	if err != nil {
		return err
	}
	if first.GetPort() == 0 || first.GetPort() > math.MaxUint16 {
		return invalid("%d is no TCP port; use 1 to %d", first.GetPort(), math.MaxUint16)
	}
	return v.callUnlessHeld(ctx, first.GetSession(), func(guest *guestclient.Client) error {
		conn, err := guest.Dial(ctx, uint16(first.GetPort()))
		if err != nil {
			return err
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		if err := stream.Send(&pb.ForwardResponse{}); err != nil {
			return err
		}
		// This goroutine ends with the handler, which closes both the request and conn.
		go func() {
			requests := &messageReader{rest: first.GetData(), next: func() ([]byte, error) {
				message, err := stream.Receive()
				return message.GetData(), err
			}}
			if _, err := io.Copy(conn, requests); err == nil {
				_ = conn.CloseWrite() // A broken conn shows in the other direction.
			}
		}()
		_, err = io.Copy(messageWriter(func(data []byte) error { return stream.Send(&pb.ForwardResponse{Data: data}) }), conn)
		return err
	})
}

// readStream returns a stream's first message, and a reader of the data in that and all that follow.
func readStream[T any](stream *connect.ClientStream[T], dataOf func(*T) []byte) (first *T, _ io.Reader, _ error) {
	if !stream.Receive() {
		return nil, nil, cmp.Or(stream.Err(), invalid("the upload is empty"))
	}
	return stream.Msg(), &messageReader{rest: dataOf(stream.Msg()), next: func() ([]byte, error) {
		if !stream.Receive() {
			return nil, cmp.Or(stream.Err(), io.EOF)
		}
		return dataOf(stream.Msg()), nil
	}}, nil
}

// messageReader reads the data of a stream of messages.
type messageReader struct {
	rest []byte
	next func() ([]byte, error)
}

func (m *messageReader) Read(p []byte) (n int, err error) {
	for len(m.rest) == 0 {
		if m.rest, err = m.next(); errors.Is(err, io.EOF) {
			return 0, io.EOF
		} else if err != nil {
			return 0, err
		}
	}
	n = copy(p, m.rest)
	m.rest = m.rest[n:]
	return n, nil
}

// messageWriter sends each write as a message.
type messageWriter func([]byte) error

func (send messageWriter) Write(p []byte) (int, error) {
	if err := send(p); err != nil {
		return 0, err
	}
	return len(p), nil
}
