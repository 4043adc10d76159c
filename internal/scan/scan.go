//go:build !race

package scan

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

// Main scans stdin, whose name is the one argument (empty for a directory), and returns an exit code.
// Findings are no failure. With code 1, stderr says why and quotes nothing of the file.
func Main(args []string) int {
	if len(args) != 1 {
		fmt.Fprintln(os.Stderr, "usage: bulkhead-scan NAME < FILE")
		return 2
	}
	if err := run(args[0]); err != nil {
		fmt.Fprintln(os.Stderr, "bulkhead-scan:", err)
		return 1
	}
	return 0
}

func run(name string) error {
	if err := confine(); err != nil {
		return fmt.Errorf("cannot confine itself: %w", err)
	}
	secrets, err := newSecretFinder()
	if err != nil {
		return err
	}
	var content bytes.Buffer
	if info, err := os.Stdin.Stat(); err == nil {
		content.Grow(int(min(info.Size(), fleet.MaxArtifactMiB<<20)) + bytes.MinRead)
	}
	if _, err := content.ReadFrom(io.LimitReader(os.Stdin, fleet.MaxArtifactMiB<<20+1)); err != nil {
		return err
	}
	if content.Len() > fleet.MaxArtifactMiB<<20 {
		return fmt.Errorf("the file is over %d MiB", fleet.MaxArtifactMiB)
	}
	w := walker{secrets: secrets, report: newReport(), bytesLeft: maxExpandedBytes, entriesLeft: maxEntries}
	w.examine(context.Background(), place{label: name, name: name}, content.Bytes())
	result, err := protojson.Marshal(w.report.result())
	if err == nil {
		_, err = fmt.Printf("%s\n", result)
	}
	return err
}
