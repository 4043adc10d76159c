package cli

import (
	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

func (a *app) topologyCommand() *cobra.Command {
	type cpuJSON struct {
		CPU    int  `json:"cpu"`
		Core   int  `json:"core"`
		Socket int  `json:"socket"`
		L3     *int `json:"l3"`
		NUMA   *int `json:"numa"`
	}
	var sysroot string
	cmd := &cobra.Command{
		Use:   "topology",
		Short: "Show this host's online CPUs as placement sees them, offline",
		Long: "Show this host's online CPUs as placement sees them, offline.\nEach core, socket and L3 cache is named by its lowest CPU.\n" +
			`With --json it prints {"cpus": [{"cpu", "core", "socket", "l3", "numa"}]}, with null where there is none.`,
		Example: "  bulkhead node topology --json",
		Args:    takes(),
		RunE: func(*cobra.Command, []string) error {
			topology, err := host.ReadTopology(sysroot)
			if err != nil {
				return err
			}
			var cpus []cpuJSON
			for _, cpu := range topology.CPUs {
				cpus = append(cpus, cpuJSON{cpu.ID, cpu.Core, cpu.Socket, unlessNone(cpu.L3), unlessNone(cpu.NUMA)})
			}
			return a.print(map[string]any{"cpus": cpus}, func(p *page) {
				p.row("CPU", "CORE", "SOCKET", "L3", "NUMA")
				for _, cpu := range cpus {
					p.row(cpu.CPU, cpu.Core, cpu.Socket, formatOptional(cpu.L3, ""), formatOptional(cpu.NUMA, ""))
				}
			})
		},
	}
	cmd.Flags().StringVar(&sysroot, "sysroot", "/", "read the sys/ in this `directory`")
	return cmd
}

func unlessNone(id int) *int {
	if id == host.None {
		return nil
	}
	return &id
}
