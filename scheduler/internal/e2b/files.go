package e2b

import (
	"context"
	"io/fs"
	"path"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// A list of a directory is held in memory, and the guest chooses its size.
const (
	maxEntries    = 50_000
	maxEntryBytes = 8 << 20
)

type entry struct {
	Name          string    `json:"name"`
	Path          string    `json:"path"`
	Type          string    `json:"type"`
	Size          uint64    `json:"size,string"`
	Mode          uint32    `json:"mode"`
	Permissions   string    `json:"permissions"`
	Owner         string    `json:"owner"`
	Group         string    `json:"group"`
	ModifiedTime  time.Time `json:"modifiedTime"`
	IsSymlink     bool      `json:"isSymlink,omitempty"`
	SymlinkTarget string    `json:"symlinkTarget,omitempty"`
}

// entryOf calls a device or a pipe a file, since the SDKs leave out of a list what has no type that they know.
func entryOf(info *pb.FileInfo) entry {
	kind, mode, link := "FILE_TYPE_FILE", fs.FileMode(info.GetMode()), info.GetLinkTarget() != ""
	switch {
	case info.GetKind() == api.FileDirectory:
		kind, mode = "FILE_TYPE_DIRECTORY", mode|fs.ModeDir
	case info.GetKind() != api.FileRegular && link:
		kind = "FILE_TYPE_SYMLINK"
	}
	return entry{
		Name: path.Base(info.GetPath()), Path: info.GetPath(), Type: kind, Size: info.GetSize(), Mode: info.GetMode(), Permissions: mode.String(),
		Owner: info.GetOwner(), Group: info.GetGroup(), ModifiedTime: info.GetModifiedAt().AsTime(), IsSymlink: link, SymlinkTarget: info.GetLinkTarget(),
	}
}

type pathRequest struct {
	Path string `json:"path"`
}

type oneEntry struct {
	Entry entry `json:"entry"`
}

func answerWith(info *pb.FileInfo, err error) (*oneEntry, error) {
	return &oneEntry{entryOf(info)}, err
}

func fileRequest(ctx context.Context, name string) *pb.FileRequest {
	v := visitOf(ctx)
	return &pb.FileRequest{Session: v.sandbox, Path: name, UnixUser: v.user}
}

func (e *endpoint) stat(ctx context.Context, request *pathRequest) (*oneEntry, error) {
	return answerWith(e.fleet.Guest.StatFile(ctx, fileRequest(ctx, request.Path)))
}

func (e *endpoint) makeDir(ctx context.Context, request *pathRequest) (*oneEntry, error) {
	return answerWith(e.fleet.Guest.MakeDirectory(ctx, fileRequest(ctx, request.Path)))
}

func (e *endpoint) remove(ctx context.Context, request *pathRequest) (*empty, error) {
	_, err := e.fleet.Guest.RemoveFile(ctx, fileRequest(ctx, request.Path))
	return &empty{}, err
}

type moveRequest struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}

func (e *endpoint) move(ctx context.Context, request *moveRequest) (*oneEntry, error) {
	v := visitOf(ctx)
	return answerWith(e.fleet.Guest.MoveFile(ctx, &pb.MoveFileRequest{Session: v.sandbox, UnixUser: v.user, Path: request.Source, Destination: request.Destination}))
}

type listDirRequest struct {
	Path  string `json:"path"`
	Depth uint32 `json:"depth"`
}

type entryList struct {
	Entries []entry `json:"entries,omitempty"`
}

func (e *endpoint) listDir(ctx context.Context, request *listDirRequest) (*entryList, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	v := visitOf(ctx)
	batches, err := e.fleet.Guest.ListDirectory(ctx, &pb.ListDirectoryRequest{Session: v.sandbox, UnixUser: v.user, Path: request.Path, Depth: request.Depth})
	if err != nil {
		return nil, err
	}
	list, bytes := &entryList{}, 0
	for batches.Receive() {
		files := batches.Msg().GetFiles()
		if bytes += proto.Size(batches.Msg()); bytes > maxEntryBytes || len(list.Entries)+len(files) > maxEntries {
			return nil, transport.Errorf(connect.CodeResourceExhausted, "the list has over %d entries or %d MiB; list fewer levels, or a smaller directory", maxEntries, maxEntryBytes>>20)
		}
		for _, info := range files {
			list.Entries = append(list.Entries, entryOf(info))
		}
	}
	defer batches.Close()
	return list, batches.Err()
}
