package relay

import (
	"cmp"
	"context"
	"errors"
	"io"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

var errNoMessage = transport.Errorf(connect.CodeInvalidArgument, "the stream ended before its first message, which names the session")

// Upload relays an archive as it arrives.
func (v *Service) Upload(ctx context.Context, stream *connect.ClientStream[pb.UploadRequest]) (*pb.UploadResponse, error) {
	return streamIn(ctx, v, stream, (*pb.UploadRequest).GetSession, "copy into", bulkheadv1connect.GuestServiceClient.Upload)
}

// Download relays an archive as it comes.
func (v *Service) Download(ctx context.Context, request *pb.DownloadRequest, stream *connect.ServerStream[pb.DownloadResponse]) error {
	return streamOut(ctx, v, request, "copy from", bulkheadv1connect.GuestServiceClient.Download, stream)
}

// streamIn cancels the node's call if the client breaks off, so that a part never passes for the whole.
func streamIn[Request, Response any](
	ctx context.Context, v *Service, stream *connect.ClientStream[Request], sessionOf func(*Request) string, action string,
	method func(bulkheadv1connect.GuestServiceClient, context.Context) (*connect.ClientStreamForClientSimple[Request, Response], error),
) (*Response, error) {
	if !stream.Receive() {
		return nil, cmp.Or(stream.Err(), errNoMessage)
	}
	id := sessionOf(stream.Msg())
	l, upstream, cancel, err := v.reachUnsupervised(ctx, id, action, "send the bytes as the input of an exec, where each write can be approved")
	if err != nil {
		return nil, err
	}
	defer cancel()
	upload, err := method(l, upstream)
	if err != nil {
		return nil, v.explainStream(ctx, upstream, id, l, err)
	}
	// A failed Send means that the node has answered; CloseAndReceive has the answer.
	for more := true; more && upload.Send(stream.Msg()) == nil; {
		more = stream.Receive()
	}
	if err := stream.Err(); err != nil {
		return nil, err
	}
	response, err := upload.CloseAndReceive()
	return response, v.explainStream(ctx, upstream, id, l, err)
}

// streamOut relays the node's messages as they come.
func streamOut[Request interface{ GetSession() string }, Response any](
	ctx context.Context, v *Service, request Request, action string,
	method func(bulkheadv1connect.GuestServiceClient, context.Context, Request) (*connect.ServerStreamForClient[Response], error),
	stream *connect.ServerStream[Response],
) error {
	l, err := v.reach(ctx, request.GetSession(), running(action))
	if err != nil {
		return err
	}
	upstream, cancel := context.WithCancel(ctx)
	defer cancel()
	chunks, err := method(l, upstream, request)
	if err != nil {
		return v.explain(ctx, request.GetSession(), l, err)
	}
	for chunks.Receive() {
		if err := stream.Send(chunks.Msg()); err != nil {
			return err
		}
	}
	defer chunks.Close()
	return v.explain(ctx, request.GetSession(), l, chunks.Err())
}

// Forward relays both directions until the node ends the stream.
func (v *Service) Forward(ctx context.Context, stream *connect.BidiStream[pb.ForwardRequest, pb.ForwardResponse]) error {
	first, err := stream.Receive()
	if err != nil {
		return errNoMessage
	}
	l, upstream, cancel, err := v.reachUnsupervised(ctx, first.GetSession(), "forward to", "make the request with an exec, which can be approved")
	if err != nil {
		return err
	}
	defer cancel()
	tunnel, err := l.Forward(upstream)
	if err != nil {
		return v.explainStream(ctx, upstream, first.GetSession(), l, err)
	}
	// While the request is open, the end of its context alone does not interrupt Receive.
	context.AfterFunc(upstream, func() { _ = tunnel.CloseResponse() })
	// This goroutine ends with the handler, which closes the request that it reads.
	go func() {
		var err error
		for message := first; err == nil; message, err = stream.Receive() {
			if tunnel.Send(message) != nil {
				return
			}
		}
		if !errors.Is(err, io.EOF) {
			cancel()
		}
		_ = tunnel.CloseRequest() // A failure shows in Receive.
	}()
	for {
		message, err := tunnel.Receive()
		if errors.Is(err, io.EOF) {
			return tunnel.CloseResponse()
		}
		if err != nil {
			return v.explainStream(ctx, upstream, first.GetSession(), l, err)
		}
		if err := stream.Send(message); err != nil {
			return err
		}
	}
}
