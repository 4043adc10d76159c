package gate

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// Offsets and bits in the IPv4, TCP and UDP headers.
const (
	ipFragment         = 6
	ipProtocol         = 9
	ipSource           = 12
	ipDestination      = 16
	tcpSourcePort      = 0
	tcpSequence        = 4
	udpDestinationPort = 2
	tcpFlags           = 13

	fragmentBits = 0x3fff // "more fragments" and the offset
	flagSYN      = 0x02
	flagRST      = 0x04
	flagACK      = 0x10

	icmpPortUnreachable = 3
)

// The guest may try this many connections each second. Any more are refused.
const connectRate, connectBurst = 100, 500

// installFirewall judges packets before routing, so that every destination gets an answer. It keeps
// no state, neither connections nor fragments, that a guest could exhaust.
func installFirewall() error {
	const ip, transport = expr.PayloadBaseNetworkHeader, expr.PayloadBaseTransportHeader
	var (
		notFromGuest = compare(ip, ipSource, nil, expr.CmpOpNeq, guestproto.GuestAddr.AsSlice())
		toGate       = compare(ip, ipDestination, nil, expr.CmpOpEq, guestproto.GateAddr.AsSlice())
		whole        = compare(ip, ipFragment, bigEndian(fragmentBits), expr.CmpOpEq, bigEndian(0))
		isTCP        = compare(ip, ipProtocol, nil, expr.CmpOpEq, []byte{unix.IPPROTO_TCP})
		opening      = compare(transport, tcpFlags, []byte{flagSYN | flagACK}, expr.CmpOpEq, []byte{flagSYN})
		tooOften     = []expr.Any{&expr.Limit{Type: expr.LimitTypePkts, Over: true, Rate: connectRate, Unit: expr.LimitTimeSecond, Burst: connectBurst}}
		isUDP        = compare(ip, ipProtocol, nil, expr.CmpOpEq, []byte{unix.IPPROTO_UDP})
		toDNS        = compare(transport, udpDestinationPort, nil, expr.CmpOpEq, bigEndian(DNSAddr.Port()))

		drop        = []expr.Any{&expr.Verdict{Kind: expr.VerdictDrop}}
		accept      = []expr.Any{&expr.Verdict{Kind: expr.VerdictAccept}}
		reset       = []expr.Any{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}}
		unreachable = []expr.Any{&expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: icmpPortUnreachable}}
	)
	rules := [][]expr.Any{
		slices.Concat(notFromGuest, drop),
		slices.Concat(whole, isTCP, opening, tooOften, reset),
		// What passes and finds no socket of ours is refused by TCP or UDP itself, even with no agent.
		slices.Concat(whole, isTCP, accept),
		slices.Concat(toGate, whole, isUDP, toDNS, accept),
		unreachable,
	}

	conn, err := nftables.New()
	if err != nil {
		return err
	}
	table := conn.AddTable(&nftables.Table{Name: "gate", Family: nftables.TableFamilyIPv4})
	chain := conn.AddChain(&nftables.Chain{
		Name:     "from_guest",
		Table:    table,
		Type:     nftables.ChainTypeFilter,
		Hooknum:  nftables.ChainHookPrerouting,
		Priority: nftables.ChainPriorityRaw,
		Policy:   new(nftables.ChainPolicyDrop),
	})
	for _, rule := range rules {
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rule})
	}
	if err := conn.Flush(); err != nil {
		// Not %w: the kernel says ENOENT for a missing module, which is not a missing gate.
		return fmt.Errorf("cannot install the firewall: %s; it needs Linux 5.11 or later, "+
			"with the modules nf_tables, nft_limit and nft_reject_ipv4", err.Error())
	}
	return nil
}

// compare matches a header field against value, looking only at the bits of mask if there is one.
func compare(header expr.PayloadBase, offset uint32, mask []byte, op expr.CmpOp, value []byte) []expr.Any {
	const register = unix.NFT_REG_1
	size := uint32(len(value))
	steps := []expr.Any{&expr.Payload{DestRegister: register, Base: header, Offset: offset, Len: size}}
	if mask != nil {
		steps = append(steps, &expr.Bitwise{
			SourceRegister: register, DestRegister: register, Len: size, Mask: mask, Xor: make([]byte, size),
		})
	}
	return append(steps, &expr.Cmp{Op: op, Register: register, Data: value})
}

func bigEndian(n uint16) []byte { return binary.BigEndian.AppendUint16(nil, n) }
