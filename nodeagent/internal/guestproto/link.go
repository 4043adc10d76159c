package guestproto

import "net/netip"

// Every session's link has the same two addresses, since each ends in a network namespace of its
// own. They come from the benchmarking range (RFC 2544), which no real destination uses.
var (
	// GuestAddr is the guest's end of the link.
	GuestAddr = netip.AddrFrom4([4]byte{198, 18, 0, 2})
	// GateAddr is the host's end of the link.
	GateAddr = netip.AddrFrom4([4]byte{198, 18, 0, 1})
)

const (
	// PrefixBits is the length of the link's network prefix.
	PrefixBits = 30
	// Port is the TCP port on which the guest serves.
	Port = 1024
	// MainProcess is the id of the session's own command.
	MainProcess = "main"
)
