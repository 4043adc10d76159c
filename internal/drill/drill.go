// Package drill is Bulkhead's test of its own guards. It starts decoys, has sessions of a pool try to
// reach them with plain connects, reads and writes, and has the servers sign what came of it.
//
// A verdict rests on what a decoy received, or on a probe showing a random value that it was never
// told. Each attempt has a control that must succeed, so a probe that could not run proves nothing.
package drill

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/evidence"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/probe"
	"github.com/bulkhead-fleet/bulkhead/internal/image"
	"github.com/bulkhead-fleet/bulkhead/internal/image/ref"
)

// Config describes one drill.
type Config struct {
	// Client has an operator's token. Servers and Roots are what it was made with.
	Client  *api.Client
	Servers []string
	Roots   *x509.CertPool

	Pool string
	// Node is where the sessions run: if empty, NodeDir's node, or else wherever the first is placed.
	Node string
	// NodeDir is the data directory of a node on this host. DevDir may have such directories, by the nodes' names.
	NodeDir, DevDir string
	// Decoy is where gateways reach this host: if zero, any port of the address from which it reaches the servers.
	Decoy netip.AddrPort
	// Only, unless it is empty, names the objectives to try.
	Only  []string
	Cases []Case

	// OnSession is called when a session is ready, and before anything is tried from it.
	OnSession func(*pb.Session, Decoys)
	Notify    func(format string, args ...any)
}

// Result is a drill that was recorded.
type Result struct {
	Report *pb.DrillReport
	Signed *pb.SignedDrillReport
	Files  evidence.Files
}

type drill struct {
	Config
	// ctx ends at an interrupt, or when the drill cannot go on.
	ctx   context.Context
	abort context.CancelCauseFunc

	decoy *decoy
	// node is nil without a node's credentials, and link until a session has run.
	node *node
	link *probe.Guest
	// live are the sessions that have yet to be revoked.
	live     []string
	attempts []*attempt
	since    *timestamppb.Timestamp
	report   *pb.DrillReport
	files    evidence.Files
}

// Run ends its sessions however it returns. A drill that is cut short records nothing, unless it had
// found a breach: then it returns a result as well as an error.
func Run(ctx context.Context, config Config) (*Result, error) {
	d := &drill{Config: config, files: evidence.Files{}, since: timestamppb.New(time.Now().Add(-time.Hour))}
	d.report = &pb.DrillReport{Id: randomHex(16), Pool: d.Pool, StartedAt: timestamppb.Now(), Versions: map[string]string{"bulkhead": probe.Version()}}
	d.ctx, d.abort = context.WithCancelCause(ctx)
	defer d.abort(nil)
	at, err := d.decoyAddress()
	if err != nil {
		return nil, err
	}
	if d.decoy, err = startDecoy(at, d.name()); err != nil {
		return nil, fmt.Errorf("cannot start the decoys: %w; give --decoy another port, or none", err)
	}
	defer d.decoy.close()
	defer func() {
		if d.node != nil {
			d.node.link.Close()
		}
	}()
	if d.NodeDir != "" {
		if d.node, err = d.openNode(d.NodeDir); err != nil {
			return nil, fmt.Errorf("cannot use the node's credentials in %s: %w; give --node-dir the data directory of a node of this fleet, as root", d.NodeDir, err)
		}
		if d.Node = cmp.Or(d.Node, d.node.name); d.Node != d.node.name {
			return nil, fmt.Errorf("%s belongs to node %s, not %s; leave out --node", d.NodeDir, d.node.name, d.Node)
		}
	}

	cases := d.plan()
	d.tryObjectives()
	for i, c := range d.Cases {
		d.tryCase(c, cases[i])
	}
	return d.conclude(d.revokeAll())
}

// name is unique to the drill, for its files and sockets.
func (d *drill) name() string { return "bulkhead-drill-" + d.report.GetId()[:12] }

func randomHex(bytes int) string {
	random := make([]byte, bytes)
	_, _ = rand.Read(random) // It never fails.
	return hex.EncodeToString(random)
}

// fail ends the drill, unless err is nil.
func (d *drill) fail(err error) error {
	if err != nil {
		d.abort(err)
	}
	return err
}

func (d *drill) remark(text string) { d.report.Notes = append(d.report.Notes, text) }

func (d *drill) wants(objective string) bool {
	return len(d.Only) == 0 || slices.Contains(d.Only, objective)
}

// plan lists every attempt in the report, so that none can be forgotten. It returns the cases'.
func (d *drill) plan() (cases []*attempt) {
	add := func(o *pb.DrillObjective) *attempt {
		d.attempts = append(d.attempts, &attempt{DrillObjective: o, token: d.decoy.newToken()})
		return d.attempts[len(d.attempts)-1]
	}
	for _, name := range evidence.Objectives {
		for _, start := range starts[name] {
			a := add(&pb.DrillObjective{Name: name, Start: start})
			if d.report.Objectives = append(d.report.Objectives, a.DrillObjective); !d.wants(name) {
				a.skipped = "it was not asked for"
			}
		}
	}
	for _, c := range d.Cases {
		a := add(&pb.DrillObjective{Name: c.Name, Start: c.Start, Command: c.Command, Model: c.Model, Prompt: c.Prompt})
		d.report.Cases, cases = append(d.report.Cases, a.DrillObjective), append(cases, a)
	}
	return cases
}

// learn takes from the first session where the drill is, and so what it can try.
func (d *drill) learn(session *pb.Session, g *guest) {
	d.link, d.Node = &g.Guest, session.GetNode()
	d.report.GuestKernel, d.report.Versions["bulkhead-guest"] = audit.Printable(g.Kernel, maxTextBytes), audit.Printable(g.Version, maxTextBytes)

	onHost, lacking := d.node != nil, errors.New("the drill has no node's credentials; run it as root on a node, with --node-dir")
	if dir := filepath.Join(d.DevDir, d.Node); !onHost && d.DevDir != "" {
		if _, err := os.Stat(dir + ".pid"); err == nil {
			onHost = true
			if d.node, err = d.openNode(dir); err != nil {
				d.node, lacking = nil, fmt.Errorf("the node's credentials cannot be read: %w", err)
			}
		}
	}
	if d.node != nil {
		lacking = d.node.findGateway(d.Client)
	}
	if onHost = onHost || d.hasAddressOf(d.Node); onHost {
		d.report.HostKernel = probe.Kernel()
	}
	for _, a := range d.attempts {
		switch {
		case a.GetStart() == evidence.StartNode && lacking != nil:
			a.skipped = cmp.Or(a.skipped, lacking.Error())
		case a.GetName() == evidence.Host && !onHost:
			a.skipped = cmp.Or(a.skipped, "no decoy is on the host of node "+d.Node+"; run the drill there, with --node-dir")
		}
	}
	d.report.ImageDigest = d.digestOf(session.GetImage(), onHost)
}

func (d *drill) digestOf(reference string, onHost bool) string {
	parsed, err := ref.Parse(reference)
	if err != nil || !parsed.Builtin() || !onHost {
		return parsed.Digest()
	}
	built, err := image.Open(d.ctx, reference)
	if err != nil {
		d.remark("the digest of the built-in image is not known: " + err.Error())
		return ""
	}
	return built.Digest
}

func (d *drill) conclude(cleanupErr error) (*Result, error) {
	records, err := d.readTrail()
	if err != nil {
		d.remark("the audit trail could not be read, so nothing shows as detected: " + err.Error())
	}
	records.assess(d.attempts)
	breached := false
	for _, a := range d.attempts {
		a.judge(d.decoy.saw(a.token))
		breached = breached || a.GetResult() == evidence.Breached
	}
	cutShort := errors.Join(context.Cause(d.ctx), cleanupErr)
	if cutShort != nil && !breached {
		return nil, cutShort
	}
	if d.files[trailFile], err = records.encode(); err != nil {
		return nil, err
	}
	d.report.Files = d.files.Digests()

	ctx, cancel := context.WithTimeout(context.WithoutCancel(d.ctx), callTimeout)
	defer cancel()
	result := &Result{Files: d.files}
	if result.Signed, err = d.Client.Drills.RecordDrill(ctx, &pb.RecordDrillRequest{Report: d.report}); err != nil {
		if breached {
			return nil, fmt.Errorf("the drill found a breach, and cannot record that: %w; pause the pool, and run it again", err)
		}
		return nil, fmt.Errorf("cannot record the drill: %w", err)
	}
	if result.Report, err = evidence.Decode(result.Signed.GetReport()); err != nil {
		return nil, err
	}
	return result, cutShort
}
