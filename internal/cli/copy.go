package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/archive"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// A guest chooses what a download holds, so by default it cannot fill the disk.
const (
	defaultMaxDownloadMiB     = 1024
	defaultMaxDownloadEntries = 100_000
)

func (a *app) copyCommand() *cobra.Command {
	maxSize, maxEntries := size(defaultMaxDownloadMiB), uint32(0)
	cmd := &cobra.Command{
		Use:   "cp (ID:PATH LOCAL | LOCAL ID:PATH)",
		Short: "Copy a file or directory out of or into a session",
		Long: `Copy a file or directory out of or into a session, once the session has started.

As with cp -r, the copy goes into the target if that is a directory, and otherwise becomes
the target. Write a local name that has a colon as ./NAME.`,
		Example: `  bulkhead session cp "$ID":/work/report.json .
  bulkhead session cp ./data "$ID":/work`,
		Args: takes("SOURCE", "TARGET"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			from, to := parseLocation(args[0]), parseLocation(args[1])
			var err error
			switch {
			case (from.session == "") == (to.session == ""):
				return usagef("exactly one of SOURCE and TARGET must be ID:PATH")
			case from.path == "" || to.path == "":
				return usagef("missing the PATH of ID:PATH")
			case slices.Contains(args, "-"):
				return usagef("cp takes no stream; pipe through `bulkhead session exec`, or write ./- for a file of that name")
			case maxEntries == 0:
				return usagef("--max-entries must be at least 1")
			case from.session != "":
				err = a.download(ctx, from, to.path, archive.Options{MaxBytes: int64(maxSize) << 20, MaxEntries: int64(maxEntries)})
			default:
				err = a.upload(ctx, from.path, to)
			}
			if err != nil {
				return fmt.Errorf("cannot copy %s: %w", args[0], err)
			}
			return a.print(map[string]string{"source": args[0], "target": args[1]}, func(*page) {})
		}),
	}
	cmd.ValidArgsFunction = a.completeLocation
	cmd.Flags().Var(&maxSize, "max-size", "the most that a download may write")
	cmd.Flags().Uint32Var(&maxEntries, "max-entries", defaultMaxDownloadEntries, "the most files and directories that a download may make")
	return cmd
}

// location is a path in a session, or a local one if session is empty.
type location struct{ session, path string }

func parseLocation(text string) location {
	session, path, found := strings.Cut(text, ":")
	if !found || strings.ContainsAny(session, "./") || session == "" {
		return location{path: text}
	}
	return location{session, path}
}

func (a *app) download(ctx context.Context, from location, target string, options archive.Options) error {
	// The guest must not choose which entry of a local directory it replaces.
	if name := path.Base(path.Clean(from.path)); name != "." && name != ".." && name != "/" {
		options.Name = name
	} else if _, err := os.Lstat(target); err == nil {
		return errors.New("that path gives the copy no name; use its full path, or a target that does not exist yet")
	}
	if err := a.awaitStart(ctx, from.session); err != nil {
		return err
	}
	defer a.explainWake(ctx, from.session)()
	// An interrupt goes by way of an error, so that Unpack removes the file that it was writing.
	ctx, release := interruptible(ctx)
	defer release()
	stream, err := a.client.Guest.Download(ctx, &pb.DownloadRequest{Session: from.session, Path: from.path})
	if err != nil {
		return causeOr(ctx, err)
	}
	defer stream.Close()
	err = archive.Unpack(&downloadReader{stream: stream}, target, options)
	switch {
	case err != nil && stream.Err() != nil:
		return causeOr(ctx, stream.Err())
	case errors.Is(err, archive.ErrLimit):
		return fmt.Errorf("%w; raise --max-size or --max-entries", err)
	default:
		return err
	}
}

type downloadReader struct {
	stream *connect.ServerStreamForClient[pb.DownloadResponse]
	unread []byte
}

func (r *downloadReader) Read(buffer []byte) (int, error) {
	for len(r.unread) == 0 {
		if !r.stream.Receive() {
			if err := r.stream.Err(); err != nil {
				return 0, err
			}
			return 0, io.EOF
		}
		r.unread = r.stream.Msg().Data
	}
	n := copy(buffer, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

func (a *app) upload(ctx context.Context, source string, to location) error {
	if _, err := os.Stat(source); err != nil {
		return err
	}
	if err := a.awaitStart(ctx, to.session); err != nil {
		return err
	}
	defer a.explainWake(ctx, to.session)()
	// The client cannot repeat a stream that it has sent, but the files can be packed again.
	var pauses transport.Backoff
	for giveUp := time.Now().Add(api.DefaultRetryFor); ; {
		err := a.sendArchive(ctx, source, to)
		if api.RefusalOf(err).GetReason() != api.RefusalNoLeader || time.Now().After(giveUp) || pauses.Wait(ctx) != nil {
			return err
		}
	}
}

func (a *app) sendArchive(ctx context.Context, source string, to location) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := a.client.Guest.Upload(ctx)
	if err != nil {
		return err
	}
	sender := &uploadWriter{stream: stream, next: &pb.UploadRequest{Session: to.session, Path: to.path}}
	chunks := bufio.NewWriterSize(sender, api.MaxChunkBytes)
	if err = archive.Pack(chunks, source); err == nil {
		err = chunks.Flush()
	}
	if err != nil && !sender.refused {
		cancel()
		_, _ = stream.CloseAndReceive()
		return err
	}
	// If the server stopped reading, its answer says why.
	_, err = stream.CloseAndReceive()
	return err
}

type uploadWriter struct {
	stream  *connect.ClientStreamForClientSimple[pb.UploadRequest, pb.UploadResponse]
	next    *pb.UploadRequest
	refused bool
}

func (w *uploadWriter) Write(data []byte) (n int, err error) {
	for chunk := range slices.Chunk(data, api.MaxChunkBytes) {
		w.next.Data = chunk
		if err := w.stream.Send(w.next); err != nil {
			w.refused = errors.Is(err, io.EOF)
			return n, err
		}
		w.next = &pb.UploadRequest{}
		n += len(chunk)
	}
	return n, nil
}
