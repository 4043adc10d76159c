package cli

import (
	"cmp"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// release is set by the Makefile.
var release string

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version of this program",
		Example: "  bulkhead version",
		Args:    takes(),
		RunE: func(*cobra.Command, []string) error {
			version := "(devel)"
			if build, ok := debug.ReadBuildInfo(); ok {
				version = cmp.Or(build.Main.Version, version)
			}
			version = cmp.Or(release, version)
			platform := runtime.GOOS + "/" + runtime.GOARCH
			return a.print(map[string]string{"version": version, "go": runtime.Version(), "platform": platform}, func(p *page) {
				p.linef("bulkhead %s %s %s", version, runtime.Version(), platform)
			})
		},
	}
}
