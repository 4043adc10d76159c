package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

// hostList is a flag that gives names their addresses.
type hostList map[string][]netip.Addr

func addHostFlag(cmd *cobra.Command, hosts *map[string][]netip.Addr) {
	cmd.Flags().Var((*hostList)(hosts), "add-host", "an address that the gateway uses for a destination's host, in place of DNS (repeatable)")
}

func (*hostList) String() string { return "" }
func (*hostList) Type() string   { return "HOST=ADDRESS" }

func (h *hostList) Set(text string) error {
	name, number, _ := strings.Cut(text, "=")
	address, err := netip.ParseAddr(number)
	if err != nil {
		return errors.New("write it as HOST=ADDRESS, such as tickets.example.test=10.0.0.7")
	}
	if name, err = policy.NormalizeHost(name); err != nil {
		return fmt.Errorf("it %w", err)
	}
	if *h == nil {
		*h = hostList{}
	}
	(*h)[name] = append((*h)[name], address)
	return nil
}
