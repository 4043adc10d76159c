//go:build !race

// Command bulkhead-scan looks for secrets and executables in one artifact. Node agents run it.
package main

import (
	"os"

	"github.com/bulkhead-fleet/bulkhead/internal/scan"
)

func main() { os.Exit(scan.Main(os.Args[1:])) }
