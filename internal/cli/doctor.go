package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/nodeagent"
)

func (a *app) doctorCommand() *cobra.Command {
	var config nodeagent.Config
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check whether this host is fit to be a node, and say how to fix it",
		Long: `Check whether this host is fit to be a node, and say how to fix it.
It works offline, and exits 1 if a check fails.`,
		Example: "  sudo bulkhead doctor\n  sudo bulkhead doctor --runtime kata --reserved-cpus 0-1",
		Args:    takes(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			findings := nodeagent.Doctor(cmd.Context(), config)
			failed := 0
			for _, finding := range findings {
				if finding.Failed() {
					failed++
				}
			}
			err := a.print(map[string]any{"findings": findings}, func(p *page) {
				for _, finding := range findings {
					p.row(stateCell(finding.Status), finding.Check, finding.Message())
				}
			})
			if err == nil && failed > 0 {
				return fmt.Errorf("%s failed", plural(failed, "check"))
			}
			return err
		},
	}
	runtimeFlags(cmd, &config.RuntimeConfig)
	cmd.Flags().Var((*cpuList)(&config.ReservedCPUs), "reserved-cpus", "CPUs whose cores the node keeps for the host, or none (default: the first core)")
	return nodeDirFlag(cmd, &config.DataDir)
}
