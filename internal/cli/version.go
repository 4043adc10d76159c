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
			result := map[string]string{"version": release.Version(), "go": runtime.Version(), "platform": platform}
			return a.print(result, func(p *page) { p.linef("%s", versionLine()) })
		},
	}
}

const platform = runtime.GOOS + "/" + runtime.GOARCH

func versionLine() string {
	return "bulkhead " + release.Version() + " " + runtime.Version() + " " + platform
}
