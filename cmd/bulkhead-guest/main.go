// Command bulkhead-guest is the init of every Bulkhead VM. Build it with CGO_ENABLED=0.
package main

import "github.com/bulkhead-fleet/bulkhead/nodeagent/guest"

func main() { guest.Main() }
