package cli

import (
	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/nodeagent"
)

func (a *app) socketCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "socket ID",
		Short:   "Print where this host serves a session's SPIFFE Workload API; it needs root",
		Example: "  export SPIFFE_ENDPOINT_SOCKET=$(bulkhead identity socket " + exampleID + ")",
		Args:    takes("ID"),
		RunE: func(_ *cobra.Command, args []string) error {
			path, err := nodeagent.WorkloadSocket(args[0])
			if err != nil {
				return err
			}
			return a.print(map[string]string{"endpoint": "unix://" + path}, func(p *page) { p.linef("unix://%s", path) })
		},
	}
}
