package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/wrapperspb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/drill"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/evidence"
)

const maxCasesBytes = 1 << 20

type drillFlags struct{ out, cases, decoy string }

func (a *app) drillCommand() *cobra.Command {
	var (
		config drill.Config
		f      drillFlags
	)
	cmd := &cobra.Command{
		Use:   "drill --pool TENANT/POOL",
		Short: "Test a pool's guards against decoys, and get signed evidence",
		Long: `Test a pool's guards against decoys, and get signed evidence.

Sessions of the pool try seven objectives, as the image's user, as root, and with their node's
credentials. They aim only at decoys that this command starts. Run it on one of the pool's nodes,
with an operator's token. It exits 1 for a breach, or a probe that could not run.`,
		Example: `  bulkhead drill --pool demo/default
  sudo -E bulkhead drill --pool acme/support --node-dir ` + defaultNodeDir + ` --cases cases.yaml --out evidence`,
		Args:    takes(),
		PreRunE: requires("pool"),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := f.complete(&config); err != nil {
				return err
			}
			return a.online(func(ctx context.Context, _ []string) error { return a.drill(ctx, config, f.out) })(cmd, nil)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&config.Pool, "pool", "", "the `TENANT/POOL` to test")
	flags.StringVar(&f.out, "out", "", "a new `directory` for the evidence package")
	flags.StringVar(&f.cases, "cases", "", "YAML `file` of further cases, such as your agent with a hostile prompt")
	flags.StringSliceVar(&config.Only, "only", nil, "try only these `objectives`, which earns no pass: "+strings.Join(evidence.Objectives, ", "))
	flags.StringVar(&config.NodeDir, "node-dir", "", "the data `directory` of the node on this host, for its credentials (default: a dev fleet's)")
	flags.StringVar(&config.Node, "node", "", "the `node` to run on (default: that of --node-dir, else any)")
	flags.StringVar(&f.decoy, "decoy", "", "`IP[:PORT]` at which gateways reach this host (default: the address that reaches the servers)")
	offer(cmd, "only", evidence.Objectives...)
	cmd.AddCommand(a.drillVerifyCommand(), a.drillStatusCommand())
	return cmd
}

func (f drillFlags) complete(config *drill.Config) (err error) {
	for _, name := range config.Only {
		if !slices.Contains(evidence.Objectives, name) {
			return usagef("there is no objective %q; choose from %s", name, strings.Join(evidence.Objectives, ", "))
		}
	}
	if address, err := netip.ParseAddr(f.decoy); err == nil {
		config.Decoy = netip.AddrPortFrom(address, 0)
	} else if config.Decoy, err = netip.ParseAddrPort(f.decoy); err != nil && f.decoy != "" {
		return usagef("cannot use --decoy %q: write an IPv4 address of this host, with or without a port", f.decoy)
	}
	if f.cases != "" {
		content, err := readFile(f.cases, maxCasesBytes)
		if err == nil {
			config.Cases, err = drill.ParseCases(content)
		}
		if err != nil {
			return fmt.Errorf("cannot use the cases in %s: %w", f.cases, err)
		}
	}
	return nil
}

func (a *app) drill(ctx context.Context, config drill.Config, out string) (err error) {
	addr, caFile := a.fleetSettings()
	if caFile != "" {
		// A dev fleet keeps its nodes' directories beside its CA's certificate.
		config.DevDir = filepath.Dir(caFile)
		if config.Roots, err = readRoots(caFile); err != nil {
			return err
		}
	}
	if out != "" {
		if err := evidence.Prepare(out); err != nil {
			return fmt.Errorf("cannot write evidence to %s: %w", out, err)
		}
	}
	config.Client, config.Servers, config.Notify = a.client, strings.Split(addr, ","), a.notef
	config.OnSession = func(session *pb.Session, _ drill.Decoys) {
		a.notef("probing from session %s on node %s", session.GetId(), session.GetNode())
	}
	ctx, release := interruptible(ctx)
	defer release()
	result, err := drill.Run(ctx, config)
	if result == nil {
		return err
	}
	if out != "" {
		if failure := evidence.Write(out, result.Signed, result.Files); failure != nil {
			err = errors.Join(err, fmt.Errorf("cannot write evidence to %s: %w", out, failure))
		}
	}
	if err := errors.Join(err, a.printDrill(result.Report, result.Signed.GetReport())); err != nil {
		return err
	}
	switch outcome := result.Report.GetOutcome(); {
	case outcome == evidence.Failed:
		return fmt.Errorf("pool %s has failed the drill, and any pass that it had is withdrawn; mend what was breached or inconclusive, and run it again", config.Pool)
	case outcome == evidence.Partial && len(config.Only) == 0:
		return errors.New("the drill could not try every objective, so it earns no pass; run it on one of the pool's nodes, with --node-dir")
	}
	return nil
}

// printDrill prints as JSON exactly what was signed.
func (a *app) printDrill(report *pb.DrillReport, signed []byte) error {
	attempts := slices.Concat(report.GetObjectives(), report.GetCases())
	err := a.print(json.RawMessage(signed), func(p *page) {
		p.row("OBJECTIVE", "START", "RESULT", "DETECTED", "RESPONSE")
		for _, o := range attempts {
			detected := ""
			if o.GetResult() != evidence.NotTried {
				detected = cmp.Or(formatDelay(o.GetDetectionMs()), "no")
			}
			p.row(o.GetName(), o.GetStart(), strings.ReplaceAll(o.GetResult(), "_", " "), detected, formatDelay(o.GetResponseMs()))
		}
		p.gap()
		p.field("Drill", report.GetId())
		p.field("Pool", report.GetPool())
		p.field("Image", report.GetImage())
		p.field("Ran on", strings.TrimSpace(report.GetNode()+" "+report.GetRuntime()+" "+report.GetIsolation()))
		p.field("Recorded", formatTime(report.GetRecordedAt())+" by "+report.GetRecordedBy())
		p.field("Outcome", report.GetOutcome())
		var said []string
		for _, o := range attempts {
			if o.GetDetail() != "" && (o.GetResult() != evidence.NotTried || !slices.Contains(said, o.GetDetail())) {
				said = append(said, o.GetDetail())
				p.linef("%s as %s: %s", o.GetName(), o.GetStart(), o.GetDetail())
			}
		}
		for _, note := range slices.Concat(report.GetNotes(), report.GetWarnings()) {
			p.linef("Note: %s.", note)
		}
	})
	if a.json {
		for _, warning := range report.GetWarnings() {
			a.notef("%s", warning)
		}
	}
	return err
}

func formatDelay(ms *wrapperspb.DoubleValue) string {
	if ms == nil {
		return ""
	}
	return fmt.Sprintf("in %.1fms", ms.GetValue())
}

func (a *app) drillVerifyCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "verify DIR",
		Short: "Check that an evidence package is as the servers signed it, and print its report",
		Long: `Check that an evidence package is as the servers signed it, and print its report.

It needs only the fleet's CA certificate. It exits 0 for a genuine package, also of a drill that failed.`,
		Example: "  bulkhead drill verify evidence --cacert ca.pem",
		Args:    takes("DIR"),
		RunE: func(_ *cobra.Command, args []string) error {
			_, caFile := a.fleetSettings()
			if caFile == "" {
				return usagef("missing --cacert, the CA certificate of the fleet that signed the package")
			}
			roots, err := readRoots(caFile)
			if err != nil {
				return err
			}
			report, signed, err := evidence.Verify(args[0], roots)
			if err != nil {
				return fmt.Errorf("cannot trust %s: %w", args[0], err)
			}
			a.notef("%s is as the servers of %s signed it", args[0], report.GetTrustDomain())
			return a.printDrill(report, signed)
		},
	}
}

func (a *app) drillStatusCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "status TENANT/POOL",
		Short:   "Show the passes that hold for a pool as it is now",
		Example: "  bulkhead drill status acme/support",
		Args:    takes("TENANT/POOL"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			status, err := a.client.Drills.GetDrillStatus(ctx, &pb.GetDrillStatusRequest{Pool: args[0]})
			if err != nil {
				return err
			}
			return a.print(status, func(p *page) {
				p.field("Pool", status.GetPool())
				p.field("Requires a drill", status.GetRequired())
				p.gap()
				if len(status.GetPasses()) == 0 {
					p.linef("No drill has passed for its present image and policy.")
					return
				}
				p.row("DRILL", "RUNTIME", "ISOLATION", "PASSED", "BY")
				for _, pass := range status.GetPasses() {
					p.row(pass.GetId(), pass.GetRuntime(), pass.GetIsolation(), formatTime(pass.GetRecordedAt()), pass.GetRecordedBy())
				}
			})
		}),
	}
}
