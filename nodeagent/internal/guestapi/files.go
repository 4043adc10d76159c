package guestapi

import (
	"context"
	"io/fs"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
)

type fileRequest interface {
	GetSession() string
	GetPath() string
	GetUnixUser() string
}

func pathOf(request fileRequest) guestclient.Path {
	return guestclient.Path{Name: request.GetPath(), User: request.GetUnixUser()}
}

func describeFile(info guestclient.FileInfo) *pb.FileInfo {
	kind := api.FileOther
	switch info.Mode.Type() {
	case 0:
		kind = api.FileRegular
	case fs.ModeDir:
		kind = api.FileDirectory
	}
	return &pb.FileInfo{
		Path: info.Path, Kind: kind, Size: info.Size, Mode: uint32(info.Mode.Perm()), Owner: info.Owner, Group: info.Group,
		ModifiedAt: timestamppb.New(time.Unix(0, info.ModifiedUnixNano)), LinkTarget: info.LinkTarget,
	}
}

// onFile makes a call that answers with a file's description.
func (v *Service) onFile(
	ctx context.Context, request fileRequest, operation func(*guestclient.Client, context.Context, guestclient.Path) (guestclient.FileInfo, error),
) (*pb.FileInfo, error) {
	var info guestclient.FileInfo
	err := v.callUnlessHeld(ctx, request.GetSession(), func(guest *guestclient.Client) (err error) {
		info, err = operation(guest, ctx, pathOf(request))
		return err
	})
	return describeFile(info), err
}

// ReadFile sends a file's content as it comes.
func (v *Service) ReadFile(ctx context.Context, request *pb.FileRequest, stream *connect.ServerStream[pb.ReadFileResponse]) error {
	return v.callUnlessHeld(ctx, request.GetSession(), func(guest *guestclient.Client) error {
		return guest.ReadFile(ctx, pathOf(request), messageWriter(func(data []byte) error {
			return stream.Send(&pb.ReadFileResponse{Data: data})
		}))
	})
}

// WriteFile hands the guest a file's content as it arrives.
func (v *Service) WriteFile(ctx context.Context, stream *connect.ClientStream[pb.WriteFileRequest]) (*pb.FileInfo, error) {
	first, content, err := readStream(stream, (*pb.WriteFileRequest).GetData)
	if err != nil {
		return nil, err
	}
	return v.onFile(ctx, first, func(guest *guestclient.Client, ctx context.Context, path guestclient.Path) (guestclient.FileInfo, error) {
		return guest.WriteFile(ctx, path, content)
	})
}

// StatFile describes a file.
func (v *Service) StatFile(ctx context.Context, request *pb.FileRequest) (*pb.FileInfo, error) {
	return v.onFile(ctx, request, (*guestclient.Client).StatFile)
}

// ListDirectory sends the guest's entries as they come.
func (v *Service) ListDirectory(ctx context.Context, request *pb.ListDirectoryRequest, stream *connect.ServerStream[pb.ListDirectoryResponse]) error {
	return v.callUnlessHeld(ctx, request.GetSession(), func(guest *guestclient.Client) error {
		return guest.ListDirectory(ctx, pathOf(request), request.GetDepth(), func(files []guestclient.FileInfo) error {
			batch := &pb.ListDirectoryResponse{}
			for _, file := range files {
				batch.Files = append(batch.Files, describeFile(file))
			}
			return stream.Send(batch)
		})
	})
}

// MakeDirectory makes a directory and its parents.
func (v *Service) MakeDirectory(ctx context.Context, request *pb.FileRequest) (*pb.FileInfo, error) {
	return v.onFile(ctx, request, (*guestclient.Client).MakeDirectory)
}

// MoveFile renames a file or directory.
func (v *Service) MoveFile(ctx context.Context, request *pb.MoveFileRequest) (*pb.FileInfo, error) {
	return v.onFile(ctx, request, func(guest *guestclient.Client, ctx context.Context, path guestclient.Path) (guestclient.FileInfo, error) {
		return guest.MoveFile(ctx, path, request.GetDestination())
	})
}

// RemoveFile removes a file or a whole directory.
func (v *Service) RemoveFile(ctx context.Context, request *pb.FileRequest) (*pb.RemoveFileResponse, error) {
	return &pb.RemoveFileResponse{}, v.callUnlessHeld(ctx, request.GetSession(), func(guest *guestclient.Client) error {
		return guest.RemoveFile(ctx, pathOf(request))
	})
}
