// Package transport holds the HTTP/2 and JSON settings that every Bulkhead client and listener shares.
package transport

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// BaseURL stands in for whichever address a Client is connected to.
const BaseURL = "https://bulkhead"

const (
	// A frozen guest stalls its streams. The connection's window covers all of its streams at once,
	// so that a stalled one never holds up another.
	streamsPerConnection = 128
	streamWindowBytes    = 256 << 10
)

func http2Config() *http.HTTP2Config {
	return &http.HTTP2Config{
		MaxConcurrentStreams:          streamsPerConnection,
		MaxReceiveBufferPerStream:     streamWindowBytes,
		MaxReceiveBufferPerConnection: streamsPerConnection * streamWindowBytes,
		SendPingTimeout:               10 * time.Second,
		PingTimeout:                   10 * time.Second,
	}
}

// ParseAddrs accepts host:port and https://host:port, and returns host:port.
func ParseAddrs(addrs []string) ([]string, error) {
	if len(addrs) == 0 {
		return nil, errors.New("no server address was given")
	}
	parsed := make([]string, len(addrs))
	for i, addr := range addrs {
		parsed[i] = strings.TrimSuffix(strings.TrimPrefix(strings.TrimSpace(addr), "https://"), "/")
		host, port, err := net.SplitHostPort(parsed[i])
		number, portErr := strconv.ParseUint(port, 10, 16)
		if err != nil || host == "" || portErr != nil || number == 0 || strings.Contains(parsed[i], "/") {
			return nil, fmt.Errorf("cannot use server address %q: write it as https://HOST:PORT", addr)
		}
	}
	return parsed, nil
}
