// Command bulkhead is the command line of a Bulkhead fleet, and its daemons.
package main

import (
	"os"

	"github.com/bulkhead-fleet/bulkhead/internal/cli"
)

func main() {
	os.Exit(cli.Main(os.Args[1:]))
}
