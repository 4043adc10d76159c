package dev

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

// fetchGuestFiles has an installation get the guests' kernel and busybox if it lacks them, as one from
// the tarball does at first. A failure is not the end: the runtime may need neither, and says so if it does.
func (f *fleet) fetchGuestFiles(ctx context.Context) {
	script, err := exec.LookPath(filepath.Join(host.AssetDir(), "fetch-guest"))
	if err != nil {
		return // In a checkout, `make setup` has done this.
	}
	fetch := exec.CommandContext(ctx, script)
	fetch.Stdout, fetch.Stderr = os.Stderr, os.Stderr
	if err := fetch.Run(); err != nil && ctx.Err() == nil {
		f.Notify("%s failed (%v), so sessions may lack a kernel or the built-in image", script, err)
	}
}
