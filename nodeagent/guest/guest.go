// Package guest is the program inside every VM. It sets the machine up, then runs processes and
// copies files for the node agent. Nothing on the host trusts it.
package guest

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/internal/drill/probe"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/guest/internal/boot"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/guest/internal/service"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/microvm/bootspec"
)

// Main runs bulkhead-guest and does not return. Anywhere but as the first process of one of our
// VMs or containers, or as a drill's probe, it changes nothing and exits with status 2.
func Main() {
	switch {
	case boot.IsInit(bootspec.ServeArg):
		fmt.Fprintln(os.Stderr, "bulkhead-guest:", serve(boot.Setup, service.Options{}))
	case boot.IsInit(bootspec.ProbeArg):
		fmt.Println(bootspec.ProbeMarker)
	case boot.IsContainerInit(guestproto.OwnKernelArg):
		serveContainer(service.Options{})
	case boot.IsContainerInit(guestproto.SharedKernelArg):
		serveContainer(service.Options{SharedKernel: true})
	case os.Getpid() != 1 && slices.Equal(os.Args[1:], []string{probe.Arg}):
		probe.Serve(os.Stdin, os.Stdout, guestproto.GuestAddr, guestproto.GateAddr)
		os.Exit(0)
	default:
		fmt.Fprintln(os.Stderr, "bulkhead-guest: this program runs only as the init of a Bulkhead VM; use `bulkhead run` to start one")
		os.Exit(2)
	}
	boot.End()
}

// serveContainer does not return. It leaves ending the machine to whoever made the container.
func serveContainer(options service.Options) {
	options.Contained = true
	fmt.Fprintln(os.Stderr, "bulkhead-guest:", serve(boot.SetupContainer, options))
	os.Exit(1)
}

// serve returns only when it fails.
func serve(setup func() error, options service.Options) error {
	if err := setup(); err != nil {
		return err
	}
	listener, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(netip.AddrPortFrom(guestproto.GuestAddr, guestproto.Port)))
	if err != nil {
		return err
	}
	options.Init, options.Peer = true, guestproto.GateAddr
	return service.Serve(listener, options)
}
