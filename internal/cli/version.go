package cli

import (
	"runtime"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/internal/release"
)

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version of this program",
		Example: "  bulkhead version",
		Args:    takes(),
		RunE: func(*cobra.Command, []string) error {
			version := release.Version()
			platform := runtime.GOOS + "/" + runtime.GOARCH
			return a.print(map[string]string{"version": version, "go": runtime.Version(), "platform": platform}, func(p *page) {
				p.linef("bulkhead %s %s %s", version, runtime.Version(), platform)
			})
		},
	}
}
