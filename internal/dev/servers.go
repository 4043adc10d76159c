package dev

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

func serverName(i int) string { return "server-" + strconv.Itoa(i+1) }

// isMember goes by the CA certificate, which a server writes once the fleet answers through it.
func (f *fleet) isMember(server int) bool {
	_, err := os.Stat(f.path(serverName(server), "ca.pem"))
	return err == nil
}

// startServers brings up those of an earlier run, or the first of a new fleet, and then joins the rest.
func (f *fleet) startServers(ctx context.Context) (Env, error) {
	if f.isMember(f.Servers) {
		return Env{}, fmt.Errorf("the fleet in %s has more than %d servers; pass the same --servers as before, or another --data-dir", f.Dir, f.Servers)
	}
	both, err := f.serverAddresses(".addr", ".e2b-addr")
	if err != nil {
		return Env{}, err
	}
	addresses := both[:f.Servers]
	f.e2bAddresses = both[f.Servers:]
	env := Env{Addr: "https://" + strings.Join(addresses, ",https://"), CACert: f.path("ca.pem"), E2BURL: "http://" + f.e2bAddresses[0]}
	var joining []int
	for i, address := range addresses {
		switch {
		case f.isMember(i):
			err = f.startServer(i, address, "--addr", env.Addr)
		case i == 0 && !f.isMember(1):
			err = f.startServer(i, address)
		default:
			joining = append(joining, i)
		}
		if err != nil {
			return Env{}, err
		}
	}
	if err := f.connect(ctx, &env); err != nil {
		return Env{}, err
	}

	for _, i := range joining {
		token, err := f.client.Servers.CreateServerToken(ctx, &pb.CreateServerTokenRequest{})
		if err != nil {
			return Env{}, err
		}
		tokenFile := f.path(serverName(i) + ".token")
		if err := durable.WriteFile(tokenFile, []byte(token.GetToken()+"\n"), 0o600); err != nil {
			return Env{}, err
		}
		if err := f.startServer(i, addresses[i], "--addr", env.Addr, "--cacert", env.CACert, "--join-token-file", tokenFile); err != nil {
			return Env{}, err
		}
	}
	return env, f.await(ctx, "the servers", func() error {
		list, err := f.client.Servers.ListServers(ctx, &pb.ListServersRequest{})
		if err == nil && (len(list.GetServers()) < f.Servers || slices.ContainsFunc(list.GetServers(), func(s *pb.Server) bool { return !s.GetVoter() })) {
			err = errors.New("not all have a vote")
		}
		return err
	})
}

func (f *fleet) startServer(i int, address string, more ...string) error {
	weakest := api.IsolationEmulated
	if f.Runtime.Insecure {
		weakest = api.IsolationProcess
	}
	name := serverName(i)
	more = slices.Concat(more, f.ServerFlags)
	return f.children.start(name, append([]string{
		"server", "run", "--data-dir", f.path(name), "--name", name, "--listen", address, "--lease", f.Lease.String(), "--min-isolation", weakest,
		"--e2b-listen", "http://" + f.e2bAddresses[i],
		"--exception-owner", "bulkhead dev", "--exception-purpose", "Try Bulkhead on one machine",
		"--webhook-url", f.WebhookURL, "--webhook-secret-file", f.WebhookSecretFile,
	}, more...)...)
}

func (f *fleet) connect(ctx context.Context, env *Env) error {
	founder := serverName(0)
	var ca []byte
	// The server writes the CA certificate after the token.
	if err := f.await(ctx, founder, func() (err error) { ca, err = os.ReadFile(f.path(founder, "ca.pem")); return err }); err != nil {
		return err
	}
	token, err := os.ReadFile(f.path(founder, "operator.token"))
	if err != nil {
		return err
	}
	env.Token = strings.TrimSpace(string(token))
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	config := api.Config{Addrs: strings.Split(env.Addr, ","), Token: env.Token, RootCAs: roots, RetryFor: -1}
	// Without retries, a server that has died is noticed at once.
	probe, err := api.NewClient(config)
	if err != nil {
		return err
	}
	defer probe.Close()
	err = f.await(ctx, founder, func() error {
		_, err := probe.Fleet.GetFleet(ctx, &pb.GetFleetRequest{})
		return err
	})
	if err != nil {
		return err
	}
	config.RetryFor = 0
	if f.client, err = api.NewClient(config); err != nil {
		return err
	}
	return durable.WriteFile(env.CACert, ca, 0o644)
}

// serverAddresses returns an address for each server, for one suffix after another. It keeps the ports
// of the last run if they are free, in files with those suffixes, so that open shells keep working.
func (f *fleet) serverAddresses(suffixes ...string) (addresses []string, err error) {
	for i := range f.Servers * len(suffixes) {
		path := f.path(serverName(i%f.Servers) + suffixes[i/f.Servers])
		last, _ := os.ReadFile(path) // There is none on the first run.
		listener, err := net.Listen("tcp", "127.0.0.1:"+string(last))
		if err != nil {
			if listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
				return nil, err
			}
		}
		defer listener.Close() // Not before all are chosen, or two could get the same port.
		addresses = append(addresses, listener.Addr().String())
		_, port, _ := net.SplitHostPort(addresses[i])
		if err := durable.WriteFile(path, []byte(port), 0o600); err != nil {
			return nil, err
		}
	}
	return addresses, nil
}
