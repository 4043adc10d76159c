package cli

import (
	"context"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) artifactCommand() *cobra.Command {
	return noun("artifact", "Fetch what sessions have exported, and review what was flagged",
		a.artifactListCommand(), a.artifactShowCommand(), a.artifactGetCommand(),
		a.artifactReviewCommand("approve", "Let a flagged artifact be fetched; a harness cannot", func(ctx context.Context, r *pb.ReviewArtifactRequest) (*pb.Artifact, error) {
			return a.client.Artifacts.ApproveArtifact(ctx, r)
		}),
		a.artifactReviewCommand("reject", "Keep a flagged artifact from everyone, for good; a harness cannot", func(ctx context.Context, r *pb.ReviewArtifactRequest) (*pb.Artifact, error) {
			return a.client.Artifacts.RejectArtifact(ctx, r)
		}))
}

func (a *app) artifactListCommand() *cobra.Command {
	var (
		request pb.ListArtifactsRequest
		limit   uint
	)
	cmd := &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List artifacts, oldest first",
		Example: `  bulkhead artifact list --session "$SESSION"
  bulkhead artifact list --pool acme/support --state flagged`,
		Args: takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			list, err := fetchPages(ctx, a.client.Artifacts.ListArtifacts, &request, limit)
			if err != nil {
				return err
			}
			return a.print(list, func(p *page) {
				p.row("ARTIFACT", "STATE", "POOL", "PATH", "BYTES", "FINDINGS", "AGE")
				for _, artifact := range list.Artifacts {
					p.row(artifact.Id, stateCell(artifact.State), artifact.Pool, artifact.Path, artifact.SizeBytes, artifact.FindingCount, formatAge(artifact.CreatedAt))
				}
			})
		}),
	}
	cmd.Flags().StringVar(&request.Pool, "pool", "", "only those of this `TENANT/POOL`")
	cmd.Flags().StringSliceVar(&request.States, "state", nil, "only those in these `states`, such as flagged")
	offer(cmd, "state", api.ArtifactClean, api.ArtifactFlagged, api.ArtifactApproved, api.ArtifactRejected,
		api.ArtifactMissing, api.ArtifactFailed, api.ArtifactExpired, api.ArtifactLost)
	addLimitFlag(cmd, &limit)
	cmd.Flags().StringVar(&request.Session, "session", "", "only this session's")
	return cmd
}

func (a *app) artifactShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "show ID",
		Short:   "Show an artifact's digest, findings and review",
		Example: `  bulkhead artifact show "$ARTIFACT"`,
		Args:    takes("ID"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			artifact, err := a.client.Artifacts.GetArtifact(ctx, &pb.GetArtifactRequest{Id: args[0]})
			if err != nil {
				return err
			}
			return a.print(artifact, func(p *page) { renderArtifact(p, artifact) })
		}),
	}
}

func renderArtifact(p *page, artifact *pb.Artifact) {
	p.field("Artifact", artifact.Id)
	p.field("State", stateCell(artifact.State))
	p.field("Reason", artifact.Reason)
	p.field("Session", artifact.Session)
	p.field("Pool", artifact.Pool)
	p.field("Node", artifact.Node)
	p.field("Path", artifact.Path)
	if artifact.Digest != "" {
		p.field("Content", map[bool]string{false: "a file of ", true: "a directory, in a tar archive of "}[artifact.Directory]+plural(artifact.SizeBytes, "byte"))
	}
	p.field("Digest", artifact.Digest)
	p.field("Created", formatTime(artifact.CreatedAt))
	p.field("Expires", formatTime(artifact.ExpiresAt))
	if review := artifact.Review; review != nil {
		p.field(map[bool]string{false: "Rejected", true: "Approved"}[review.Approved], fmt.Sprintf("by %s at %s", review.Who, formatTime(review.Time)))
		p.field("Because", review.Reason)
	}
	if len(artifact.Findings) == 0 {
		return
	}
	p.gap()
	p.row("FINDING", "RULE", "FILE", "LINE")
	for _, finding := range artifact.Findings {
		var line string
		if finding.Line > 0 {
			line = strconv.Itoa(int(finding.Line))
		}
		p.row(finding.Kind, finding.Rule, finding.Path, line)
	}
	if listed := uint32(len(artifact.Findings)); artifact.FindingCount > listed {
		p.linef("and %d more", artifact.FindingCount-listed)
	}
}

func (a *app) artifactReviewCommand(verb, short string, review func(context.Context, *pb.ReviewArtifactRequest) (*pb.Artifact, error)) *cobra.Command {
	var reason string
	cmd := &cobra.Command{
		Use:     verb + " ID",
		Short:   short,
		Example: `  bulkhead artifact ` + verb + ` "$ARTIFACT" --reason "read every line"`,
		Args:    takes("ID"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			artifact, err := review(ctx, &pb.ReviewArtifactRequest{Id: args[0], Reason: reason})
			if err != nil {
				return err
			}
			return a.print(artifact, func(p *page) { p.linef("Artifact %s, %s, is %s", artifact.Id, artifact.Digest, artifact.State) })
		}),
	}
	cmd.Flags().StringVar(&reason, "reason", "", "why, for the record and the audit trail")
	return cmd
}
