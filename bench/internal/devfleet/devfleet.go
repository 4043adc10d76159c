// Package devfleet runs `bulkhead dev` for a suite that needs real daemons and real sessions. The suite must be Isolated.
package devfleet

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/internal/dev"
)

// Assets has the kernel and busybox. The path is from the top of the checkout.
const Assets = "lib/bulkhead"

// Fleet is one server, one gateway and one node, with the tenant "demo".
type Fleet struct {
	*api.Client
	// Dir is dev's data directory.
	Dir string

	binary string
	env    dev.Env
	dev    *Process
}

// Start passes flags on to `bulkhead dev`, and returns once the fleet takes sessions.
func Start(ctx context.Context, b *measure.Bench, flags ...string) (_ *Fleet, err error) {
	f := &Fleet{}
	if _, err = b.Binary("bulkhead-guest"); err != nil {
		return nil, err
	}
	if f.binary, err = b.Binary("bulkhead"); err != nil {
		return nil, err
	}
	if f.Dir, err = b.TempDir("dev"); err != nil {
		return nil, err
	}
	assets, err := filepath.Abs(Assets)
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(f.binary, slices.Concat([]string{"dev", "--data-dir", f.Dir}, flags)...)
	cmd.Env = append(os.Environ(), "BULKHEAD_ASSETS="+assets)
	if f.dev, err = StartProcess(ctx, cmd, f.Dir+".log", f.connect); err != nil {
		return nil, err
	}
	return f, nil
}

func (f *Fleet) connect() (err error) {
	if f.env, err = dev.ReadEnv(f.Dir); err != nil {
		return err
	}
	ca, err := os.ReadFile(f.env.CACert)
	if err != nil {
		return err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	f.Client, err = api.NewClient(api.Config{Addrs: strings.Split(f.env.Addr, ","), Token: f.env.Token, RootCAs: roots})
	return err
}

// Close ends the daemons and their sessions.
func (f *Fleet) Close() {
	f.Client.Close()
	f.dev.Stop()
}

// PID is that of a daemon, such as "gateway-1".
func (f *Fleet) PID(daemon string) (int, error) {
	content, err := os.ReadFile(filepath.Join(f.Dir, daemon+".pid"))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(string(bytes.TrimSpace(content)))
}

// Command is the bulkhead command, as the fleet's operator.
func (f *Fleet) Command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, f.binary, args...)
	cmd.Env = append(os.Environ(), "BULKHEAD_ADDR="+f.env.Addr, "BULKHEAD_TOKEN="+f.env.Token, "BULKHEAD_CACERT="+f.env.CACert)
	return cmd
}

// CLI runs Command, and returns what it printed.
func (f *Fleet) CLI(ctx context.Context, args ...string) (string, error) {
	output, err := f.Command(ctx, args...).Output()
	if failure, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("bulkhead %s: %w: %s", strings.Join(args, " "), err, bytes.TrimSpace(failure.Stderr))
	}
	return string(bytes.TrimSpace(output)), err
}
