package watchdog

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net"
	"time"
)

// The protocol is one line of JSON each way per request, on a connection that stays open. The agent
// and the watchdog are upgraded separately, so every message names its version.
const (
	protocolVersion = 1
	// maxSpared ids, of at most 64 bytes each, fit in a message.
	maxSpared       = 1024
	maxMessageBytes = 72 << 10

	// maxExtension catches a deadline from the wrong clock, which would disarm the watchdog for years.
	maxExtension = time.Hour
)

type request struct {
	Version int           `json:"version"`
	Until   time.Duration `json:"until_ns"` // on host.Uptime's clock
	// Spare names the groups that run on after that. A watchdog that does not know the field freezes them.
	Spare []string `json:"spare,omitempty"`
}

type reply struct {
	Version int    `json:"version"`
	Refusal string `json:"refusal,omitempty"`
}

// channel is either end of a connection.
type channel struct {
	net.Conn
	lines *bufio.Reader
}

func newChannel(conn net.Conn) *channel {
	return &channel{Conn: conn, lines: bufio.NewReaderSize(conn, maxMessageBytes)}
}

func (c *channel) send(message any) error { return json.NewEncoder(c.Conn).Encode(message) }

// receive fails with a malformedError if the peer has sent something other than a message.
func (c *channel) receive(message any) error {
	line, err := c.lines.ReadSlice('\n')
	if len(line) == maxMessageBytes && err != nil {
		return malformedError{fmt.Errorf("longer than %d bytes", maxMessageBytes)}
	}
	if err != nil {
		return err
	}
	if err := json.Unmarshal(line, message); err != nil {
		return malformedError{err}
	}
	return nil
}

type malformedError struct{ cause error }

func (e malformedError) Error() string { return "malformed message: " + e.cause.Error() }
