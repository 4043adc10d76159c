// Package release says which release of Bulkhead is running.
package release

import (
	"cmp"
	"runtime/debug"
	"strings"
)

// stamped is set by the Makefile.
var stamped string

// Version is a semantic version without a "v": the Makefile's, or else that of the module if Go recorded one.
func Version() string {
	if build, ok := debug.ReadBuildInfo(); ok && stamped == "" {
		if version, ok := strings.CutPrefix(build.Main.Version, "v"); ok {
			return version
		}
	}
	return cmp.Or(stamped, "0.0.0-devel")
}
