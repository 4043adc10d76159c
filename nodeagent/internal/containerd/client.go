package containerd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"time"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/namespaces"
)

// callTimeout bounds the calls that containerd answers by itself, without a shim.
const callTimeout = 10 * time.Second

// The oldest containerd that takes a shim by its path.
const minMajor, minMinor = 1, 6

// withClient connects for one piece of work. A connection that was kept would still be backing off
// when containerd has long been restarted.
func withClient(ctx context.Context, address, namespace string, work func(context.Context, *client.Client) error) error {
	// The client waits for a socket that is not there, and then reports only a time-out.
	probe, err := new(net.Dialer).DialContext(ctx, "unix", address)
	if err != nil {
		fix := "start it with `systemctl start containerd`, or give the address of its socket"
		if errors.Is(err, fs.ErrPermission) {
			fix = "run as root"
		}
		return fmt.Errorf("cannot reach containerd: %w; %s", err, fix)
	}
	_ = probe.Close()
	c, err := client.New(address)
	if err != nil {
		return fmt.Errorf("cannot reach containerd: %w", err)
	}
	defer c.Close()
	return work(namespaces.WithNamespace(ctx, namespace), c)
}

// Version asks the containerd at address for its version. One that is too old is an error.
func Version(ctx context.Context, address string) (version string, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	err = withClient(ctx, address, namespaces.Default, func(ctx context.Context, c *client.Client) error {
		answer, err := c.Version(ctx)
		if err != nil {
			return fmt.Errorf("containerd does not answer at %s: %w; see `journalctl -u containerd`", address, err)
		}
		version = answer.Version
		return checkVersion(version)
	})
	return version, err
}

// checkVersion lets pass a version that it cannot read, such as a development build's.
func checkVersion(version string) error {
	var major, minor int
	for _, format := range []string{"%d.%d", "v%d.%d"} {
		if _, err := fmt.Sscanf(version, format, &major, &minor); err == nil && (major < minMajor || major == minMajor && minor < minMinor) {
			return fmt.Errorf("containerd %s is too old; install %d.%d or later", version, minMajor, minMinor)
		}
	}
	return nil
}
