// Package nomaddriver is the Nomad task driver "bulkhead", which runs each task as a session on the
// Bulkhead node of its own host.
//
// The driver runs no VM and decides nothing: it asks the servers, with the node's certificate, and
// tells Nomad what becomes of the session. So it may be killed at any moment. All that the next one
// needs is the session's id, which Nomad keeps, and each task's output goes through a relay process
// that outlives both.
package nomaddriver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/go-plugin"
	"github.com/rs/zerolog"
	"google.golang.org/grpc"
)

// handshake is Nomad's. The cookie is no secret: it only tells a plugin who has launched it.
var handshake = plugin.HandshakeConfig{
	ProtocolVersion:  2,
	MagicCookieKey:   "NOMAD_PLUGIN_MAGIC_COOKIE",
	MagicCookieValue: "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255",
}

// Main runs the plugin, or one of its relays, and returns the exit code.
func Main(args []string) int {
	if len(args) == 3 && args[0] == relayCommand {
		return relayMain(args[1], args[2])
	}
	if os.Getenv(handshake.MagicCookieKey) != handshake.MagicCookieValue {
		fmt.Fprintln(os.Stderr, `This is a plugin for Nomad to run. Put it in the agent's plugin_dir, and add a plugin "nomad-driver-bulkhead" block to the agent's configuration.`)
		return 2
	}
	// The plugin outlives the agent that reads its log.
	signal.Ignore(syscall.SIGPIPE)
	// With these names the agent logs each line at its own level.
	zerolog.LevelFieldName, zerolog.MessageFieldName = "@level", "@message"
	plugin.Serve(&plugin.ServeConfig{
		HandshakeConfig: handshake,
		Plugins:         plugin.PluginSet{"driver": served{driver: newDriver(progressDir, zerolog.New(os.Stderr))}},
		GRPCServer:      plugin.DefaultGRPCServer,
		Logger:          hclog.New(&hclog.LoggerOptions{Level: hclog.Warn, JSONFormat: true}),
	})
	return 0
}

// served implements plugin.GRPCPlugin.
type served struct {
	plugin.NetRPCUnsupportedPlugin
	driver *driver
}

func (s served) GRPCServer(_ *plugin.GRPCBroker, server *grpc.Server) error {
	s.driver.register(server)
	return nil
}

func (served) GRPCClient(context.Context, *plugin.GRPCBroker, *grpc.ClientConn) (any, error) {
	return nil, errors.ErrUnsupported
}
