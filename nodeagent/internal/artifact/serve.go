package artifact

import (
	"context"
	"errors"
	"io"
	"io/fs"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// ReadArtifact implements wireconnect.ArtifactStoreServiceHandler.
func (s *Store) ReadArtifact(_ context.Context, request *wire.ReadArtifactRequest, stream *connect.ServerStream[wire.ReadArtifactResponse]) error {
	file, err := s.open(request.GetSession(), request.GetDigest())
	if errors.Is(err, fs.ErrNotExist) {
		return transport.Errorf(connect.CodeNotFound, "this node has no such artifact")
	}
	if err != nil {
		return err
	}
	defer file.Close()
	for chunk := make([]byte, api.MaxChunkBytes); err == nil; {
		var n int
		if n, err = file.Read(chunk); n > 0 {
			err = stream.Send(&wire.ReadArtifactResponse{Data: chunk[:n]})
		} else if errors.Is(err, io.EOF) {
			return nil
		}
	}
	return err
}
