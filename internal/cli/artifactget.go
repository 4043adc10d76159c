package cli

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/archive"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func (a *app) artifactGetCommand() *cobra.Command {
	var forReview bool
	cmd := &cobra.Command{
		Use:   "get ID [TARGET]",
		Short: "Fetch an artifact, and check it against its digest",
		Long: `Fetch an artifact, and check it against its digest before any of it is used. A directory is unpacked.

It goes into TARGET if that is a directory, and otherwise becomes TARGET; the default is the
working directory. Nothing is ever replaced. With - it goes to stdout, a directory as a tar archive.`,
		Example: `  bulkhead artifact get "$ARTIFACT"
  bulkhead artifact get "$ARTIFACT" - | patch -p1`,
		Args: takes("ID", "[TARGET]"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			target := "."
			if len(args) > 1 {
				target = args[1]
			}
			if target == "-" && a.json {
				return usagef("--json and - would both write to stdout; name a TARGET")
			}
			ctx, release := interruptible(ctx)
			defer release()
			return a.getArtifact(ctx, &pb.DownloadArtifactRequest{Id: args[0], ForReview: forReview}, target)
		}),
	}
	cmd.Flags().BoolVar(&forReview, "for-review", false, "fetch it although it is flagged; only those who may approve it can")
	return cmd
}

func (a *app) getArtifact(ctx context.Context, request *pb.DownloadArtifactRequest, target string) error {
	artifact, err := a.client.Artifacts.GetArtifact(ctx, &pb.GetArtifactRequest{Id: request.Id})
	if err != nil {
		return causeOr(ctx, err)
	}
	// The scratch directory is beside the target, so that a finished file can be moved there.
	beside := os.TempDir()
	if target != "-" {
		if target, err = freeTarget(target, path.Base(artifact.Path)); err != nil {
			return err
		}
		beside = filepath.Dir(target)
	}
	scratch, err := os.MkdirTemp(beside, ".bulkhead-")
	if err != nil {
		return fmt.Errorf("cannot write in %s: %w", beside, errors.Unwrap(err))
	}
	defer os.RemoveAll(scratch) //nolint:errcheck // at worst a hidden directory is left
	content, err := os.Create(filepath.Join(scratch, "content"))
	if err != nil {
		return err
	}
	defer content.Close()
	if err := a.downloadArtifact(ctx, request, artifact, content); err != nil {
		return causeOr(ctx, err)
	}
	if _, err := content.Seek(0, io.SeekStart); err != nil {
		return err
	}
	if target == "-" {
		// A reader that hangs up ends this process before any deferred call.
		_ = os.RemoveAll(scratch)
		_, err := io.Copy(a.stdout, content)
		return err
	}
	if err := checkFree(target); err != nil { // The download may have taken long.
		return err
	}
	if err := deliver(artifact, content, target); err != nil {
		return fmt.Errorf("cannot write %s: %w", target, err)
	}
	return a.print(artifact, func(p *page) { p.linef("Wrote %s, which matches %s", target, artifact.Digest) })
}

func freeTarget(target, name string) (string, error) {
	if info, err := os.Stat(target); err == nil && info.IsDir() {
		target = filepath.Join(target, name)
	} else if strings.HasSuffix(target, string(filepath.Separator)) {
		return "", fmt.Errorf("there is no directory %s; make it first, or leave out the slash", target)
	}
	return filepath.Clean(target), checkFree(target)
}

func checkFree(target string) error {
	switch _, err := os.Lstat(target); {
	case err == nil:
		return fmt.Errorf("%s exists, and an artifact replaces nothing; remove it, or name another target", target)
	case !errors.Is(err, fs.ErrNotExist):
		return err
	}
	return nil
}

func (a *app) downloadArtifact(ctx context.Context, request *pb.DownloadArtifactRequest, artifact *pb.Artifact, w io.Writer) error {
	stream, err := a.client.ArtifactContent.DownloadArtifact(ctx, request)
	if err != nil {
		return err
	}
	defer stream.Close()
	sum, size := sha256.New(), uint64(0)
	for size <= artifact.SizeBytes && stream.Receive() {
		n, err := io.MultiWriter(w, sum).Write(stream.Msg().Data)
		if size += uint64(n); err != nil {
			return err
		}
	}
	if err := stream.Err(); err != nil {
		return err
	}
	if wire.Digest(sum) != artifact.Digest {
		return fmt.Errorf("what came as artifact %s does not match its digest, so none of it was kept; try again, or through another server", artifact.Id)
	}
	return nil
}

// deliver unpacks with every check, since the digest proves only that this is what the node recorded.
func deliver(artifact *pb.Artifact, content *os.File, target string) error {
	if !artifact.Directory {
		return os.Rename(content.Name(), target)
	}
	options := archive.Options{Name: path.Base(artifact.Path), MaxBytes: int64(artifact.SizeBytes), MaxEntries: fleet.MaxArtifactEntries}
	// The name is new, so nothing is there that an entry could be written through.
	if err := archive.Unpack(content, target, options); err != nil {
		return errors.Join(err, os.RemoveAll(target))
	}
	return nil
}
