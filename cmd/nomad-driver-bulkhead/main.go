// Command nomad-driver-bulkhead is the plugin with which Nomad runs tasks as Bulkhead sessions.
package main

import (
	"os"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver"
)

func main() {
	os.Exit(nomaddriver.Main(os.Args[1:]))
}
