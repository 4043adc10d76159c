package egress

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/devfleet"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
)

const (
	tenant      = "demo"
	destination = "http1"
	guestClient = "/tmp/client"
)

// grant makes a pool whose sessions may read their own ticket at the origin.
func (r *rig) grant(ctx context.Context) error {
	if _, err := r.fleet.Secrets.PutSecret(ctx, &pb.PutSecretRequest{Name: tenant + "/key", Value: r.origin.secret}); err != nil {
		return err
	}
	pool := &pb.Pool{Name: "caller", Tenant: tenant, Sensitivity: "internal", Image: "builtin:busybox", Memory: "256MiB"}
	fleet := &pb.Fleet{Pools: []*pb.Pool{pool}}
	for name, http2 := range map[string]bool{destination: false, "http2": true} {
		pool.Tools = append(pool.Tools, name+"/read")
		fleet.Destinations = append(fleet.Destinations, &pb.Destination{
			Name: name, Tenant: tenant, Owner: "bench", Purpose: "Be measured",
			Url: r.origin.url(http2), Ca: string(r.origin.certificate), PrivateRanges: []string{"127.0.0.1/32"},
			Credential: &pb.Credential{Secret: "key", As: "bearer"}, Tools: []*pb.Tool{{Name: "read", Method: "GET", Path: "/tickets/{ticket}"}},
		})
	}
	_, err := r.fleet.Fleet.Apply(ctx, &pb.ApplyRequest{Fleet: fleet})
	return err
}

// newSession returns once the session is running, and has the client.
func (r *rig) newSession(ctx context.Context) (id string, stop func(), err error) {
	if id, err = r.fleet.CLI(ctx, "run", "-d", "--pool", tenant+"/caller", "--param", "ticket=41", "--", "sleep", "3600"); err != nil {
		return "", nil, err
	}
	stop = func() { _, _ = r.fleet.CLI(ctx, "session", "stop", id) } // If not, it ends with the fleet.
	err = devfleet.Until(ctx, func() error {
		_, err := r.fleet.CLI(ctx, "session", "cp", r.client, id+":"+guestClient)
		return err
	})
	return id, stop, err
}

func (r *rig) startSession(ctx context.Context, l load) (p proxy, err error) {
	p.pids = map[string]int{}
	for name, daemon := range map[string]string{gate: "node-1", gateway: "gateway-1", server: "server-1"} {
		if p.pids[name], err = r.fleet.PID(daemon); err != nil {
			return p, err
		}
	}
	var id string
	id, p.stop, err = r.newSession(ctx)
	made := 0
	p.call = func(ctx context.Context, requests int) error {
		if _, err := r.fleet.CLI(ctx, append([]string{"session", "exec", id, "--", guestClient}, r.clientArgs(l, requests)...)...); err != nil {
			return err
		}
		made += requests
		return r.awaitRecords(ctx, "gateway", audit.KindRequest, "GET", id, made)
	}
	return p, err
}

// awaitRecords waits until the server has exactly that many from daemons of a role. It reads the server's files,
// since a search would add to the server's CPU time.
func (r *rig) awaitRecords(ctx context.Context, role, kind, action, session string, want int) error {
	text := fmt.Appendf(nil, `"kind":%q,"action":%q,"outcome":%q,"session":%q`, kind, action, audit.OK, session)
	return devfleet.Until(ctx, func() error {
		paths, err := filepath.Glob(filepath.Join(r.fleet.Dir, "server-1/audit/chains", role+"*", "*.jsonl"))
		found := 0
		for _, path := range paths {
			lines, readErr := os.ReadFile(path)
			found, err = found+bytes.Count(lines, text), errors.Join(err, readErr)
		}
		if err == nil && found != want {
			err = fmt.Errorf("the audit trail has %d records with %s, and should have %d", found, text, want)
		}
		return err
	})
}
