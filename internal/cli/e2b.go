package cli

import (
	"fmt"
	"net"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// withE2B gives a server --e2b-listen, and completes config before it runs.
func withE2B(cmd *cobra.Command, config *scheduler.Config) {
	address := cmd.Flags().String("e2b-listen", "", "`HOST:PORT` for the E2B SDKs, over TLS; http://HOST:PORT is plain HTTP, on loopback only (default: none)")
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if *address != "" {
			hostPort, plain := strings.CutPrefix(strings.TrimPrefix(*address, "https://"), "http://")
			if config.E2BListener, err = net.Listen("tcp", hostPort); err != nil {
				return fmt.Errorf("cannot listen: %w; choose another HOST:PORT with --e2b-listen", err)
			}
			defer config.E2BListener.Close()
			config.E2BPlainHTTP = plain
		}
		return run(cmd, args)
	}
}
