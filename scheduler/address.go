package scheduler

import (
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

var dnsName = regexp.MustCompile(`^(\*\.)?[\w-]{1,63}(\.[\w-]{1,63})*$`)

func isHost(host string) bool { return net.ParseIP(host) != nil || dnsName.MatchString(host) }

// isReachable is false for what can be listened on or certified, but not dialled.
func isReachable(host string) bool {
	return isHost(host) && !strings.HasPrefix(host, "*") && !net.ParseIP(host).IsUnspecified()
}

func hostName() string {
	name, _ := os.Hostname() // Each use has a fallback.
	return name
}

func defaultName() string {
	if name, _, _ := strings.Cut(strings.ToLower(hostName()), "."); fleet.ValidateName(name) == nil {
		return name
	}
	return "server"
}

func (c *Config) completeAddresses() (err error) {
	if len(c.Peers) > 0 {
		if c.Peers, err = transport.ParseAddrs(c.Peers); err != nil {
			return err
		}
	}
	if c.Advertise == "" {
		host, port, _ := net.SplitHostPort(c.Listener.Addr().String())
		hosts := slices.Concat([]string{host}, c.Hosts, []string{hostName(), "localhost"})
		c.Advertise = net.JoinHostPort(hosts[slices.IndexFunc(hosts, isReachable)], port)
	}
	parsed, err := transport.ParseAddrs([]string{c.Advertise})
	if err == nil {
		if host, _, _ := net.SplitHostPort(parsed[0]); isReachable(host) {
			c.Advertise = parsed[0]
			return nil
		}
	}
	return fmt.Errorf("cannot advertise %q: give the HOST:PORT at which other hosts reach this one", c.Advertise)
}

// hosts are the names in the server's certificate.
func (s *server) hosts() []string {
	listening, _, _ := net.SplitHostPort(s.Listener.Addr().String())
	advertised, _, _ := net.SplitHostPort(s.Advertise)
	own := slices.DeleteFunc([]string{"localhost", "127.0.0.1", "::1", hostName(), listening, advertised}, func(host string) bool { return !isReachable(host) })
	return append(own, s.Hosts...)
}
