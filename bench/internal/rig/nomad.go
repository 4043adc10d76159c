package rig

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit/nomadtest"
)

// A NomadBuild is one that `scripts/setup bench` installs.
type NomadBuild struct{ Version, Path string }

// NomadBuilds are the two that Bulkhead is compared with. The paths are from the top of the checkout.
var NomadBuilds = []NomadBuild{{"1.6.3", ".cache/nomad-old/bin/nomad"}, {"1.11.3", ".cache/nomad/bin/nomad"}}

// A NomadAgent is a Nomad process that contacts nothing, and has neither ACLs nor TLS.
type NomadAgent struct {
	process
	// HTTP is a URL, and RPC is HOST:PORT.
	HTTP, RPC string
	API       *nomad.Client
}

// StartNomad starts an agent in dir with this HCL, on port and the next two, and waits until it knows a leader.
// It refuses outside an Isolated suite. The caller must Kill it.
func StartNomad(ctx context.Context, build NomadBuild, dir string, port int, config string) (_ *NomadAgent, err error) {
	if err := nomadtest.OnlyLoopback(); err != nil {
		return nil, err
	}
	program, err := filepath.Abs(build.Path)
	if _, statErr := os.Stat(program); err != nil || statErr != nil {
		return nil, fmt.Errorf("there is no Nomad %s in %s; run `make bench` at the top of the checkout", build.Version, build.Path)
	}
	if err := nomadtest.Configure(filepath.Base(dir), dir, port, config); err != nil {
		return nil, err
	}
	a := &NomadAgent{HTTP: fmt.Sprint("http://127.0.0.1:", port), RPC: fmt.Sprint("127.0.0.1:", port+1)}
	if a.API, err = a.NewClient(); err != nil {
		return nil, err
	}
	cmd := exec.Command(program, "agent", "-config", filepath.Join(dir, "config"))
	cmd.Dir, cmd.Env = dir, nomadtest.AgentEnv(dir)
	if err := a.start(cmd, filepath.Join(dir, "log")); err != nil {
		return nil, err
	}
	err = a.until(ctx, func() error {
		if leader, err := a.API.Status().Leader(); leader == "" {
			return errors.Join(errors.New("no Nomad server leads"), err)
		}
		return nil
	})
	if err != nil {
		a.Kill()
		return nil, err
	}
	return a, nil
}

// LiveHeap is as for a Server. The agent must have enable_debug set.
func (a *NomadAgent) LiveHeap(ctx context.Context) (int64, error) {
	body, err := a.API.Raw().Response("/debug/pprof"+heapAfterCollection, new(nomad.QueryOptions).WithContext(ctx))
	if err != nil {
		return 0, err
	}
	defer body.Close()
	profile, err := io.ReadAll(body)
	if err != nil {
		return 0, err
	}
	return heapAlloc(profile)
}

// NewClient returns a client that keeps a connection of its own alive.
func (a *NomadAgent) NewClient() (*nomad.Client, error) {
	return nomad.NewClient(&nomad.Config{Address: a.HTTP, HttpClient: &http.Client{Transport: &http.Transport{DisableCompression: true}}})
}

// AwaitSigningKey keeps the making of the key, without which nothing is placed, out of the timings.
func (a *NomadAgent) AwaitSigningKey(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	return a.until(ctx, func() error {
		if keys, _, err := a.API.Keyring().List(nil); len(keys) == 0 {
			return errors.Join(errors.New("the server has no signing key"), err)
		}
		return nil
	})
}
