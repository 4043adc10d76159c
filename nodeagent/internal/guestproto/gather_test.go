package guestproto

import (
	"bytes"
	"net"
	"slices"
	"testing"
)

type packets struct {
	net.Conn
	sent [][]byte
}

func (p *packets) Write(data []byte) (int, error) {
	p.sent = append(p.sent, slices.Clone(data))
	return len(data), nil
}

func TestGathererHoldsOnlyWhatNobodyWaitsFor(t *testing.T) {
	window := func(flags, stream byte) []byte {
		return []byte{0, MuxTypeWindowUpdate, 0, flags, 0, 0, 0, stream, 0, 0, 0, 0}
	}
	data := []byte{0, MuxTypeData, 0, 0, 0, 0, 0, 1, 0, 0, 0, MuxHeaderBytes}
	const finished, abandoned = 1, 3
	for name, writes := range map[string][][]byte{
		"a request":                       {window(MuxFlagSYN, 1), data, []byte("twelve bytes")},
		"a reply that looks like an ACK":  {window(muxFlagACK, 1), data, window(muxFlagACK, 1)},
		"more room":                       {window(muxFlagACK, 1), window(0, 1)},
		"an abandoned call":               {window(muxFlagFIN, finished), window(muxFlagFIN, abandoned)},
		"more closes than it may hold on": slices.Repeat([][]byte{window(muxFlagFIN, finished)}, maxHeldBytes/MuxHeaderBytes+2),
	} {
		wire := &packets{}
		g := &Gatherer{Conn: wire}
		g.Finished(finished)
		for _, p := range writes {
			if n, err := g.Write(p); n != len(p) || err != nil {
				t.Fatalf("%s: Write = %d, %v", name, n, err)
			}
		}
		if len(wire.sent) != 1 || !bytes.Equal(wire.sent[0], slices.Concat(writes...)) {
			t.Errorf("%s was sent as %v, want one packet with all of %v", name, wire.sent, writes)
		}
	}
}
