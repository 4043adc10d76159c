package cli

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/dev"
)

// online adapts a command that talks to a fleet: a.client is set while it runs.
func (a *app) online(run func(ctx context.Context, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if err := a.connect(); err != nil {
			return err
		}
		defer a.client.Close()
		a.client.Guest = explainedGuest{a.client.Guest, a}
		return run(cmd.Context(), args)
	}
}

func (a *app) connect() error {
	addr, caFile := a.namedFleet()
	token, err := a.token()
	if err != nil {
		return err
	}
	// The dev fleet's token is read only together with its address, so it can go nowhere else.
	if addr == "" {
		env, err := a.devEnv()
		if err != nil {
			return err
		}
		addr, token, caFile = env.Addr, cmp.Or(token, env.Token), cmp.Or(caFile, env.CACert)
	}
	config := api.Config{Addrs: strings.Split(addr, ","), Token: token}
	if caFile != "" {
		if config.RootCAs, err = readRoots(caFile); err != nil {
			return err
		}
	}
	a.client, err = api.NewClient(config)
	return err
}

// namedFleet returns what the flags or else the variables say. Either may be empty.
func (a *app) namedFleet() (addr, caFile string) {
	return cmp.Or(a.addr, a.getenv("BULKHEAD_ADDR")), cmp.Or(a.caFile, a.getenv("BULKHEAD_CACERT"))
}

func (a *app) devEnv() (dev.Env, error) {
	env, err := dev.ReadEnv(a.devDir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return env, errors.New("cannot find a fleet; start one with `bulkhead dev`, or name one with BULKHEAD_ADDR or --addr")
	case err != nil:
		return env, fmt.Errorf("cannot use the dev fleet: %w; run as the user who started `bulkhead dev`, or name a fleet with BULKHEAD_ADDR or --addr", err)
	}
	return env, nil
}

func (a *app) token() (string, error) {
	token, source := a.getenv("BULKHEAD_TOKEN"), "BULKHEAD_TOKEN"
	if a.tokenFile != "" {
		content, err := readFile(a.tokenFile, maxCredentialBytes)
		if err != nil {
			return "", fmt.Errorf("cannot read the token: %w", err)
		}
		token, source = string(content), a.tokenFile
	}
	token = strings.TrimSpace(token)
	unfit := func(r rune) bool { return r <= ' ' || r >= unicode.MaxASCII }
	if strings.ContainsFunc(token, unfit) || token == "" && a.tokenFile != "" {
		return "", fmt.Errorf("cannot use the token in %s: it must hold one token and nothing else", source)
	}
	return token, nil
}

func readRoots(path string) (*x509.CertPool, error) {
	content, err := readFile(path, maxCredentialBytes)
	if err != nil {
		return nil, fmt.Errorf("cannot read the CA certificate: %w; BULKHEAD_CACERT and --cacert take the path of a PEM file", err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(content) {
		return nil, fmt.Errorf("cannot use %s as the CA certificate: it holds no PEM certificate", path)
	}
	return roots, nil
}

// fleetSettings returns the address and the CA's file that connect uses. Either may be empty.
func (a *app) fleetSettings() (addr, caFile string) {
	addr, caFile = a.namedFleet()
	if addr == "" {
		env, _ := a.devEnv()
		addr, caFile = env.Addr, cmp.Or(caFile, env.CACert)
	}
	return addr, caFile
}
