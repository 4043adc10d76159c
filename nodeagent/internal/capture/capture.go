// Package capture reads a frozen VM's disk and memory from the host, and keeps what it has read of
// revoked sessions. It neither thaws the VM nor talks to its VMM or its guest. What the guest has
// written is only ever copied: nothing here mounts or parses it.
package capture

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/evidence"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

type sender = func(*pb.CaptureChunk) error

// take sends a whole capture. The manifest goes only if the VM was frozen from the first byte to the last.
func take(ctx context.Context, session reconcile.Frozen, send sender) (*pb.CaptureManifest, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		select {
		case <-session.Gone:
			cancel(reconcile.ErrEnded)
		case <-ctx.Done():
		}
	}()
	assignment := session.Assignment
	manifest := &pb.CaptureManifest{
		Version: evidence.Version, Session: assignment.GetSession(), Pool: assignment.GetSpec().GetPool(), Node: assignment.GetPlacement().GetNode(),
		Image: assignment.GetPool().GetImage(), Runtime: session.Runtime, Isolation: string(session.Isolation), StartedAt: timestamppb.Now(),
	}
	sendWhileFrozen := func(chunk *pb.CaptureChunk) error {
		if err := session.Undisturbed(); err != nil {
			return err
		}
		return send(chunk)
	}
	for _, part := range partsOf(ctx, session.Contents) {
		out := evidence.NewEncoder(ctx, part.name, sendWhileFrozen)
		if err := part.copyTo(out); err != nil {
			// A VM that has gone fails a read in many ways.
			return nil, cmp.Or(session.Undisturbed(), context.Cause(ctx), err)
		}
		file, err := out.Finish()
		if err != nil {
			return nil, err
		}
		manifest.Files = append(manifest.Files, file)
	}
	manifest.FinishedAt = timestamppb.Now()
	return manifest, sendWhileFrozen(&pb.CaptureChunk{Kind: &pb.CaptureChunk_Manifest{Manifest: manifest}})
}

type part struct {
	name   string
	copyTo func(*evidence.Encoder) error
}

func partsOf(ctx context.Context, c vm.Contents) []part {
	disk := part{evidence.Disk, func(out *evidence.Encoder) error { return copyDisk(ctx, out, c) }}
	if c.Isolation != vm.Process {
		return []part{{evidence.Memory, func(out *evidence.Encoder) error { return copyGuestRAM(ctx, out, c.VMM, c.MemoryMiB) }}, disk}
	}
	container := &container{init: c.VMM, pids: c.Pids}
	return []part{
		{evidence.Memory, func(out *evidence.Encoder) error { return container.copyMemory(ctx, out) }},
		{evidence.MemoryMaps, container.copyIndex},
		disk,
	}
}

func copyDisk(ctx context.Context, out *evidence.Encoder, c vm.Contents) error {
	if err := writeBack(c.DiskMount); err != nil {
		return fmt.Errorf("cannot write back the scratch disk: %w", err)
	}
	info, err := os.Stat(c.Disk)
	if err != nil {
		return err
	}
	return copyFile(ctx, out, c.Disk, 0, info.Size())
}

// copyFile lets go of the file as soon as ctx ends, even while out is blocked. Otherwise a client that
// stopped reading would keep the disk or the memory of a destroyed VM allocated.
func copyFile(ctx context.Context, out *evidence.Encoder, path string, start, end int64) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	release := sync.OnceFunc(func() {
		// The VM bypasses the host's page cache, and a capture should not leave its disk there.
		_ = unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED)
		_ = file.Close() // It was only read.
	})
	defer release()
	defer context.AfterFunc(ctx, release)()
	return copySparse(out, file, start, end)
}

// writeBack puts on the disk what the host has cached for it, if it is the host that has mounted it.
func writeBack(mountPoint string) error {
	dir, err := os.Open(mountPoint)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer dir.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(dir.Fd())))
}

// copySparse copies a range of a file without reading its holes.
func copySparse(out *evidence.Encoder, file *os.File, at, end int64) error {
	for at < end {
		data, err := file.Seek(at, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || err == nil && data >= end {
			break
		} else if err != nil {
			return err
		}
		hole, err := file.Seek(data, unix.SEEK_HOLE)
		if err != nil {
			return err
		}
		if err := out.Skip(uint64(data - at)); err != nil {
			return err
		}
		at = min(hole, end)
		if err := copyRange(out, file, data, at); err != nil {
			return err
		}
	}
	return out.Skip(uint64(end - at))
}

func copyRange(out io.Writer, file *os.File, start, end int64) error {
	_, err := io.CopyN(out, io.NewSectionReader(file, start, end-start), end-start)
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%s has ended early", file.Name())
	}
	return err
}
