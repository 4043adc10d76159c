package relay

import (
	"context"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
)

const changeByExec = "make the change with an exec, which can be approved"

// ReadFile relays a file's content as it comes.
func (v *Service) ReadFile(ctx context.Context, request *pb.FileRequest, stream *connect.ServerStream[pb.ReadFileResponse]) error {
	return streamOut(ctx, v, request, "read a file in", bulkheadv1connect.GuestServiceClient.ReadFile, stream)
}

// WriteFile relays a file's content as it arrives.
func (v *Service) WriteFile(ctx context.Context, stream *connect.ClientStream[pb.WriteFileRequest]) (*pb.FileInfo, error) {
	return streamIn(ctx, v, stream, (*pb.WriteFileRequest).GetSession, "write a file in", bulkheadv1connect.GuestServiceClient.WriteFile)
}

// StatFile is refused during a pause.
func (v *Service) StatFile(ctx context.Context, request *pb.FileRequest) (*pb.FileInfo, error) {
	return call(ctx, v, request, running("look at a file in"), bulkheadv1connect.GuestServiceClient.StatFile)
}

// ListDirectory relays entries as they come.
func (v *Service) ListDirectory(ctx context.Context, request *pb.ListDirectoryRequest, stream *connect.ServerStream[pb.ListDirectoryResponse]) error {
	return streamOut(ctx, v, request, "list a directory in", bulkheadv1connect.GuestServiceClient.ListDirectory, stream)
}

// MakeDirectory is refused in a supervised pool.
func (v *Service) MakeDirectory(ctx context.Context, request *pb.FileRequest) (*pb.FileInfo, error) {
	return call(ctx, v, request, unsupervised("make a directory in", changeByExec), bulkheadv1connect.GuestServiceClient.MakeDirectory)
}

// MoveFile is refused in a supervised pool.
func (v *Service) MoveFile(ctx context.Context, request *pb.MoveFileRequest) (*pb.FileInfo, error) {
	return call(ctx, v, request, unsupervised("move a file in", changeByExec), bulkheadv1connect.GuestServiceClient.MoveFile)
}

// RemoveFile is refused in a supervised pool.
func (v *Service) RemoveFile(ctx context.Context, request *pb.FileRequest) (*pb.RemoveFileResponse, error) {
	return call(ctx, v, request, unsupervised("remove a file in", changeByExec), bulkheadv1connect.GuestServiceClient.RemoveFile)
}
