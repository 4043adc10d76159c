package cli

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

// maxManifestBytes has room for the anchors of 100,000 chains.
const maxManifestBytes = 32 << 20

// exported reads the lines of an export as they arrive.
type exported struct {
	*connect.ServerStreamForClient[pb.ExportAuditResponse]
	manifest *pb.AuditManifest
	pending  []byte
}

func (a *app) beginExport(ctx context.Context) (*exported, error) {
	stream, err := a.client.Audit.ExportAudit(ctx, &pb.ExportAuditRequest{})
	if err != nil {
		return nil, err
	}
	if !stream.Receive() {
		defer stream.Close()
		return nil, cmp.Or(stream.Err(), io.ErrUnexpectedEOF)
	}
	return &exported{stream, stream.Msg().GetManifest(), stream.Msg().GetLines()}, nil
}

func (e *exported) Read(into []byte) (int, error) {
	for len(e.pending) == 0 {
		if !e.Receive() {
			return 0, cmp.Or(e.Err(), io.EOF)
		}
		e.pending = e.Msg().GetLines()
	}
	n := copy(into, e.pending)
	e.pending = e.pending[n:]
	return n, nil
}

// writeTo puts the manifest on the first line.
func (e *exported) writeTo(w io.Writer) error {
	if err := json.NewEncoder(w).Encode(map[string]any{"manifest": messageJSON{e.manifest}}); err != nil {
		return err
	}
	_, err := io.Copy(w, e)
	return err
}

func (a *app) auditExportCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "export [FILE]",
		Short: "Write the whole trail, with its anchors, as JSON Lines",
		Long: `Write the whole trail, with its anchors, as JSON Lines.
It writes to stdout, or to a FILE that does not exist yet.`,
		Example: `  bulkhead audit export trail.jsonl
  bulkhead audit export | gzip > trail.jsonl.gz`,
		Args: takes("[FILE]"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			export, err := a.beginExport(ctx)
			if err != nil {
				return err
			}
			defer export.Close()
			if len(args) == 0 {
				return export.writeTo(a.stdout)
			}
			if err := saveExport(args[0], export); err != nil {
				return fmt.Errorf("cannot export to %s: %w", args[0], err)
			}
			chains := len(export.manifest.GetAnchors())
			return a.print(map[string]any{"file": args[0], "chains": chains}, func(p *page) { p.linef("Exported %s to %s.", plural(chains, "chain"), args[0]) })
		}),
	}
}

// saveExport leaves no part of an export under the name of a whole one, and replaces no earlier one.
func saveExport(path string, export *exported) error {
	if _, err := os.Lstat(path); err == nil {
		return errors.New("it exists; choose another name")
	}
	draft, err := os.CreateTemp(filepath.Dir(path), ".export-*")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name()) //nolint:errcheck // it is gone if all went well
	if err := errors.Join(export.writeTo(draft), draft.Close()); err != nil {
		return err
	}
	return durable.Rename(draft.Name(), path)
}

func (a *app) auditVerifyCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "verify [FILE]",
		Short: "Check the leader's copy of the trail, or an export, against the anchors in the log",
		Long: `Check the leader's copy of the trail, or an export, against the anchors in the log.
It exits 1 if the trail was changed.`,
		Example: `  bulkhead audit verify
  bulkhead audit verify trail.jsonl`,
		Args: takes("[FILE]"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			verify := a.verifyLiveTrail
			if len(args) > 0 {
				verify = func(ctx context.Context) (verification, error) { return a.verifyExport(ctx, args[0]) }
			}
			result, err := verify(ctx)
			if err == nil {
				err = a.print(result, result.render)
			}
			if err == nil && !result.Intact {
				return errors.New("the audit trail is not intact; keep it as evidence, and compare it with the other servers' copies and with earlier exports")
			}
			return err
		}),
	}
}

type verification struct {
	chain.Report
	// AsOf is when the anchors were read from the log.
	AsOf time.Time `json:"as_of"`
}

func verifyLines(manifest *pb.AuditManifest, lines io.Reader, name string) (verification, error) {
	verifier := chain.NewVerifier(manifest)
	err := verifier.Read(lines, name, 2) // The manifest is the first.
	return verification{verifier.Finish(), manifest.GetTime().AsTime()}, err
}

func (a *app) verifyLiveTrail(ctx context.Context) (verification, error) {
	export, err := a.beginExport(ctx)
	if err != nil {
		return verification{}, err
	}
	defer export.Close()
	return verifyLines(export.manifest, export, "the trail")
}

func (a *app) verifyExport(ctx context.Context, path string) (verification, error) {
	file, err := os.Open(path)
	if err != nil {
		return verification{}, err
	}
	defer file.Close()
	manifest, lines, ok := splitExport(file)
	if !ok {
		return verification{}, fmt.Errorf("cannot verify %s: its first line is not the manifest that `bulkhead audit export` writes", path)
	}
	if _, err := a.client.Audit.CheckAuditManifest(ctx, manifest); err != nil {
		return verification{}, err
	}
	return verifyLines(manifest, lines, path)
}

func splitExport(export io.Reader) (_ *pb.AuditManifest, lines io.Reader, ok bool) {
	rest := bufio.NewReaderSize(export, maxManifestBytes)
	line, err := rest.ReadSlice('\n')
	var first struct{ Manifest json.RawMessage }
	manifest := &pb.AuditManifest{}
	ok = err == nil && json.Unmarshal(line, &first) == nil && protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(first.Manifest, manifest) == nil
	return manifest, rest, ok
}

func (v verification) render(p *page) {
	if len(v.Findings) > 0 {
		p.row("PROBLEM", "CHAIN", "RECORDS", "DETAIL")
	}
	for _, finding := range v.Findings {
		var records string
		if finding.First > 0 {
			records = fmt.Sprint(finding.First)
		}
		if finding.Last > finding.First {
			records += fmt.Sprint("-", finding.Last)
		}
		p.row(finding.Problem, finding.Producer, records, finding.Detail)
	}
	verdict := "Intact"
	if !v.Intact {
		verdict = "NOT intact"
	}
	p.linef("%s: %s in %s, against the anchors of %s.", verdict, plural(v.Records, "record"), plural(v.Chains, "chain"), v.AsOf.Format(time.RFC3339))
	if v.Unanchored > 0 {
		p.linef("Leading to no anchor, and so not vouched for: %s.", plural(v.Unanchored, "record"))
	}
	if v.Disowned > 0 {
		p.linef("Not their producer's to record: %s; see `bulkhead audit search --disowned`.", plural(v.Disowned, "record"))
	}
}
