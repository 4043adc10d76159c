package auditstore

import (
	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// The trail leaves this much of its disk, or this part of a small one, to the Raft log. A server that
// cannot write that cannot record a stop.
const (
	reserveBytes = 512 << 20
	reserveShare = 10
)

// checkRoom makes no room by giving up records: whatever else has filled the disk must not erase the past.
func (s *Store) checkRoom() error {
	disk, err := s.readDisk(s.dir)
	if err != nil {
		return err
	}
	if disk.FreeBytes < min(reserveBytes, disk.Bytes/reserveShare) {
		return transport.Errorf(connect.CodeResourceExhausted,
			"this server takes no audit records, since it keeps the last %d MiB of its disk for the log; free some space, or lower --audit-size", disk.FreeBytes>>20)
	}
	return nil
}
