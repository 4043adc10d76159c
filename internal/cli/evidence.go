package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/evidence"
)

const defaultMaxCaptureBytes = 32 << 30

type captureStream = connect.ServerStreamForClient[pb.CaptureChunk]

func (a *app) captureCommand() *cobra.Command {
	return a.extracting(&cobra.Command{
		Use:   "capture ID --out DIR",
		Short: "Save a paused session's disk changes and memory, without letting it run",
		Long: `Save a paused session's disk changes and memory, without letting it run.
Its node reads both from the host. If the session is resumed meanwhile, this fails and saves nothing.
With --json it prints the manifest.`,
		Example: "  bulkhead session capture " + exampleID + " --out incident-42",
	}, func(ctx context.Context, id string) (*captureStream, error) {
		return a.client.Evidence.CaptureSession(ctx, &pb.CaptureSessionRequest{Session: id})
	})
}

// extracting completes a command that saves the capture which open streams.
func (a *app) extracting(cmd *cobra.Command, open func(ctx context.Context, id string) (*captureStream, error)) *cobra.Command {
	dir := cmd.Flags().String("out", "", "a new or empty `directory` for the files")
	maxBytes := defaultMaxCaptureBytes
	cmd.Flags().Var((*byteSize)(&maxBytes), "max-size", "the most that the files may take of this disk; their holes do not count")
	cmd.Args, cmd.PreRunE = takes("ID"), requires("out")
	cmd.RunE = a.online(func(ctx context.Context, args []string) error {
		if *dir == "" {
			return usagef("--out needs a directory")
		}
		ctx, release := interruptible(ctx)
		defer release()
		// The stream is opened only once the directory is known to be usable.
		var stream *captureStream
		manifest, err := evidence.Extract(ctx, *dir, args[0], maxBytes, func() (_ *pb.CaptureChunk, err error) {
			if stream == nil {
				if stream, err = open(ctx, args[0]); err != nil {
					return nil, err
				}
			}
			if stream.Receive() {
				return stream.Msg(), nil
			}
			return nil, cmp.Or(stream.Err(), io.EOF)
		})
		if err != nil {
			return cmp.Or(context.Cause(ctx), fmt.Errorf("nothing was saved: %w", err))
		}
		defer stream.Close()
		return a.print(manifest, func(p *page) { renderCapture(p, manifest, *dir) })
	})
	return cmd
}

func renderCapture(p *page, manifest *pb.CaptureManifest, dir string) {
	p.field("Session", manifest.Session)
	p.field("Pool", manifest.Pool)
	p.field("Image", manifest.Image)
	p.field("Node", manifest.Node)
	p.field("Isolation", formatIsolation(manifest.Isolation))
	p.field("Captured", formatTime(manifest.FinishedAt))
	p.field("Manifest", filepath.Join(dir, evidence.Manifest))
	p.gap()
	p.row("FILE", "SIZE", "SHA-256")
	for _, file := range manifest.Files {
		p.row(file.Name, formatRoughSize(file.Size), file.Sha256)
	}
	p.gap()
	p.linef("The guest wrote these, so do not mount them, and parse them only in a sandbox. They may hold the tenant's secrets.")
	p.linef("Writes that the guest had yet to flush are in %s, and not on the disk.", evidence.Memory)
}

func formatRoughSize(bytes uint64) string {
	const mebibyte = 1 << 20
	if bytes < mebibyte {
		return fmt.Sprintf("%dKiB", (bytes+1023)>>10)
	}
	return fmt.Sprintf("%dMiB", (bytes+mebibyte/2)/mebibyte)
}

func (a *app) evidenceCommand() *cobra.Command {
	var node string
	var yes bool
	fetch := a.extracting(&cobra.Command{
		Use:     "fetch ID --out DIR",
		Short:   "Save what was kept of a session, and leave it on its node",
		Example: "  bulkhead evidence fetch " + exampleID + " --out incident-42",
	}, func(ctx context.Context, id string) (*captureStream, error) {
		return a.client.Evidence.FetchEvidence(ctx, &pb.EvidenceRequest{Session: id, Node: node})
	})
	remove := &cobra.Command{
		Use:     "delete ID",
		Short:   "Delete what was kept of a session",
		Example: "  bulkhead evidence delete " + exampleID,
		Args:    takes("ID"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if err := a.confirm("Delete the evidence of session "+args[0], yes); err != nil {
				return err
			}
			deleted, err := a.client.Evidence.DeleteEvidence(ctx, &pb.EvidenceRequest{Session: args[0], Node: node})
			if err != nil {
				return err
			}
			return a.print(deleted, func(p *page) {
				p.linef("Deleted the evidence of session %s from node %s", deleted.Session, deleted.Node)
			})
		}),
	}
	addYesFlag(remove, &yes)
	for _, cmd := range []*cobra.Command{fetch, remove} {
		cmd.Flags().StringVar(&node, "node", "", "ask only this node (default: the session's, or all if the servers have pruned it)")
	}
	return noun("evidence", "List, fetch and delete what `revoke --keep-evidence` has kept", a.evidenceListCommand(), fetch, remove)
}

func (a *app) evidenceListCommand() *cobra.Command {
	request := &pb.ListEvidenceRequest{}
	cmd := &cobra.Command{
		Use:     "list [ID]",
		Aliases: []string{"ls"},
		Short:   "Ask the nodes what they keep, or are capturing; exits 0 only if all of them answered",
		Example: "  bulkhead evidence list --pool acme/support",
		Args:    takes("[ID]"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			request.Session = optional(args)
			list, err := a.client.Evidence.ListEvidence(ctx, request)
			if err != nil {
				return err
			}
			if silent := list.UnreachableNodes; len(silent) > 0 {
				err = fmt.Errorf("the list may be incomplete, as these nodes are revoked or do not answer: %s; see `bulkhead node list`", strings.Join(silent, ", "))
			}
			return errors.Join(a.print(list, func(p *page) {
				p.row("SESSION", "POOL", "NODE", "STATE", "SIZE", "KEPT", "UNTIL", "PROBLEM")
				for _, e := range list.Evidence {
					p.row(e.Session, e.Pool, e.Node, stateCell(e.State), formatRoughSize(e.StoredBytes), formatTime(e.KeptAt), formatTime(e.ExpiresAt), e.Problem)
				}
			}), err)
		}),
	}
	cmd.Flags().StringVar(&request.Pool, "pool", "", "only sessions of this `TENANT/POOL`")
	cmd.Flags().StringVar(&request.Node, "node", "", "only evidence on this node")
	return cmd
}
