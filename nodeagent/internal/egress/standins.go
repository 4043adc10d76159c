package egress

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
)

// maxNames is how many names a session may have had before a wildcard gives it no more.
const maxNames = 512

var (
	// reserved holds the link's own addresses, and after them the stand-ins.
	reserved     = netip.MustParsePrefix("198.18.0.0/16")
	firstStandIn = netip.MustParseAddr("198.18.1.1")

	errTooManyNames = fmt.Errorf("a wildcard gives a session no more than %d names", maxNames)
)

// standIns gives out addresses in turn, and never takes one back: a guest may remember an answer for
// ever. Its file has a name on each line, and tells the next agent which address was whose.
type standIns struct {
	path   string
	size   int64
	byName map[string]netip.Addr
	names  map[netip.Addr]string
}

func loadStandIns(dir string) (*standIns, error) {
	s := &standIns{path: filepath.Join(dir, "stand-ins.v1"), byName: map[string]netip.Addr{}, names: map[netip.Addr]string{}}
	content, err := os.ReadFile(s.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for line := range strings.Lines(string(content)) {
		// Half a line was never answered with, and the next is written over it.
		if name, whole := strings.CutSuffix(line, "\n"); whole {
			s.add(name)
		}
	}
	return s, nil
}

func (s *standIns) next() netip.Addr {
	n := binary.BigEndian.Uint32(firstStandIn.AsSlice()) + uint32(len(s.names))
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, n)))
}

func (s *standIns) add(name string) {
	address := s.next()
	s.byName[name], s.names[address] = address, name
	s.size += int64(len(name) + 1)
}

// addressOf limits only the names that the guest has made up, so that they crowd out no exact grant.
func (s *standIns) addressOf(name string, byWildcard bool) (netip.Addr, error) {
	if address, ok := s.byName[name]; ok {
		return address, nil
	}
	if byWildcard && len(s.names) >= maxNames || !reserved.Contains(s.next()) {
		return netip.Addr{}, errTooManyNames
	}
	file, err := os.OpenFile(s.path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return netip.Addr{}, err
	}
	// The file need outlast only the process, since no VM outlasts the host's boot.
	_, err = file.WriteAt([]byte(name+"\n"), s.size)
	if err := errors.Join(err, file.Close()); err != nil {
		return netip.Addr{}, err
	}
	s.add(name)
	return s.byName[name], nil
}
