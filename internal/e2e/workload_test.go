package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"github.com/spiffe/go-spiffe/v2/svid/jwtsvid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"github.com/spiffe/go-spiffe/v2/workloadapi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

const (
	ticketsOrigin = "https://tickets.example.test"

	workloadFleet = `
tenants: [{name: initech}]
destinations:
  - {name: tickets, tenant: initech, url: "https://tickets.example.test", owner: ops, purpose: tests, tools: [{name: read, method: GET, path: /a}]}
  - {name: wiki, tenant: initech, url: "https://wiki.example.test", owner: ops, purpose: tests, tools: [{name: read, method: GET, path: /a}]}
pools:
  - {name: plain, tenant: initech, sensitivity: internal, image: "builtin:busybox", memory: 128MiB, tools: [tickets/read, wiki/read]}
  - {name: opted, tenant: initech, sensitivity: internal, image: "builtin:busybox", memory: 128MiB, tools: [%s], workload_api: %t}
`

	pythonClient = `
import sys
from spiffe import JwtSvid, WorkloadApiClient

with WorkloadApiClient() as client:
    context = client.fetch_x509_context()
    for svid in context.x509_svids:
        roots = context.x509_bundle_set.get_bundle_for_trust_domain(svid.spiffe_id.trust_domain).x509_authorities
        svid.cert_chain[-1].verify_directly_issued_by(next(r for r in roots if r.subject == svid.cert_chain[-1].issuer))
        print(svid.spiffe_id)
    token = client.fetch_jwt_svid(audience={sys.argv[1]})
    keys = client.fetch_jwt_bundles().get_bundle_for_trust_domain(token.spiffe_id.trust_domain)
    print(JwtSvid.parse_and_validate(token.token, keys, {sys.argv[1]}).spiffe_id)
    print(client.validate_jwt_svid(token.token, sys.argv[1]).spiffe_id)
`
)

func wantStatus(t *testing.T, what string, err error, code codes.Code) {
	t.Helper()
	if status.Code(err) != code {
		t.Errorf("%s: got %v, want %s", what, err, code)
	}
}

// bareClient sends only what the test does.
func bareClient(t *testing.T, endpoint string) (client workload.SpiffeWorkloadAPIClient, withHeader context.Context) {
	conn, err := grpc.NewClient(endpoint, grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return workload.NewSpiffeWorkloadAPIClient(conn), metadata.AppendToOutgoingContext(t.Context(), "workload.spiffe.io", "true")
}

func watchSVIDs(t *testing.T, endpoint string) (next func() (count int, err error)) {
	client, ctx := bareClient(t, endpoint)
	stream, err := client.FetchX509SVID(ctx, &workload.X509SVIDRequest{})
	return func() (int, error) {
		if err != nil {
			return 0, err
		}
		response, err := stream.Recv()
		return len(response.GetSvids()), err
	}
}

func TestWorkloadAPI(t *testing.T) {
	t.Parallel()
	f := startFleetOn(t, runc(t))
	applyOpted := func(f *fleet, tools string, inGuest bool) {
		f.ok("apply", "-f", f.write("workload.yaml", fmt.Sprintf(workloadFleet, tools, inGuest)))
	}
	applyOpted(f, "tickets/read", true)
	plain := f.await(f.detach("initech/plain", "sleep infinity"), api.SessionRunning)
	opted := f.await(f.detach("initech/opted", "sleep infinity"), api.SessionRunning)
	endpointOf := func(id string) string { return strings.TrimSpace(f.ok("identity", "socket", id)) }
	endpoint := endpointOf(plain.GetId())

	f.run("go-spiffe", func(t *testing.T, f *fleet) {
		ctx := t.Context()
		client, err := workloadapi.New(ctx, workloadapi.WithAddr(endpoint))
		check(t, err)
		defer client.Close()
		fetched, err := client.FetchX509Context(ctx)
		check(t, err)
		equal(t, "SVIDs", len(fetched.SVIDs), 2)
		for _, svid := range fetched.SVIDs {
			id, _, err := x509svid.Verify(svid.Certificates, fetched.Bundles)
			check(t, err)
			equal(t, "the ID", id.String(), plain.GetSpiffeId()+"/dest/"+svid.Hint)
			leaf := f.write("leaf.pem", string(pki.EncodeCertificate(svid.Certificates[0].Raw)))
			verify := exec.CommandContext(ctx, testkit.NeedCommand(t, "openssl"), "verify", "-x509_strict", "-CAfile", f.write("roots.pem", f.ok("identity", "bundle")), leaf)
			if output, err := verify.CombinedOutput(); err != nil {
				t.Errorf("openssl: %v: %s", err, output)
			}
		}

		token, err := client.FetchJWTSVID(ctx, jwtsvid.Params{Audience: ticketsOrigin})
		check(t, err)
		keys, err := client.FetchJWTBundles(ctx)
		check(t, err)
		id, err := identity.VerifyJWT(token.Marshal(), spiffebundle.FromJWTBundle(keys.Bundles()[0]), "initech", ticketsOrigin)
		check(t, err)
		equal(t, "the token's session", id.Session(), plain.GetId())
		_, err = client.ValidateJWTSVID(ctx, token.Marshal(), ticketsOrigin)
		check(t, err)
		_, err = client.ValidateJWTSVID(ctx, token.Marshal(), "https://wiki.example.test")
		wantStatus(t, "validating for another destination", err, codes.InvalidArgument)
		_, err = client.FetchJWTSVID(ctx, jwtsvid.Params{Audience: "https://payroll.example.test"})
		wantStatus(t, "an audience that was not granted", err, codes.PermissionDenied)
		_, err = client.FetchJWTSVID(ctx, jwtsvid.Params{Audience: ticketsOrigin, ExtraAudiences: []string{"https://wiki.example.test"}})
		wantStatus(t, "two audiences", err, codes.InvalidArgument)
	})

	f.run("introspection and rotation", func(t *testing.T, f *fleet) {
		token := f.ok("identity", "jwt", plain.GetId(), "--dest", "tickets")
		f.ok("identity", "rotate")
		equal(t, "the session", f.start(token, "identity", "introspect", "--dest", "initech/tickets").exits(0).stdout.String(), plain.GetSpiffeId()+"\n")
		f.start(token, "identity", "introspect", "--dest", "initech/wiki").exits(1).says("audience")
	})

	f.run("Python's spiffe", func(t *testing.T, _ *fleet) {
		packages := testkit.RepoPath(t, ".cache", "python")
		if _, err := os.Stat(filepath.Join(packages, "spiffe")); err != nil {
			testkit.Missing(t, "Python's spiffe package; run scripts/setup test")
		}
		python := exec.CommandContext(t.Context(), testkit.NeedCommand(t, "python3"), "-c", pythonClient, ticketsOrigin)
		python.Env, python.Stderr = append(os.Environ(), "PYTHONPATH="+packages, "SPIFFE_ENDPOINT_SOCKET="+endpoint), t.Output()
		output, err := python.Output()
		check(t, err)
		equal(t, "what it validated", string(output), strings.ReplaceAll("ID/dest/tickets\nID/dest/wiki\nID\nID\n", "ID", plain.GetSpiffeId()))
	})

	f.run("a call that the specification refuses", func(t *testing.T, _ *fleet) {
		client, withHeader := bareClient(t, endpoint)
		_, err := client.FetchJWTSVID(t.Context(), &workload.JWTSVIDRequest{Audience: []string{ticketsOrigin}})
		wantStatus(t, "without the header", err, codes.InvalidArgument)
		stream, err := client.FetchX509SVID(t.Context(), &workload.X509SVIDRequest{})
		check(t, err)
		_, err = stream.Recv()
		wantStatus(t, "a stream without the header", err, codes.InvalidArgument)
		_, err = client.FetchJWTSVID(withHeader, &workload.JWTSVIDRequest{Audience: []string{ticketsOrigin}, SpiffeId: opted.GetSpiffeId()})
		wantStatus(t, "another session's ID", err, codes.PermissionDenied)
		socket, err := os.Stat(strings.TrimPrefix(endpoint, "unix://"))
		check(t, err)
		equal(t, "the socket's mode", socket.Mode().Perm(), 0o600)
	})

	f.run("a guest has it only while its pool opts in", func(t *testing.T, f *fleet) {
		client := filepath.Join(f.dir, "fetchsvid")
		build := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-ldflags=-s", "-o", client, "./testdata/fetchsvid")
		build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), t.Output()
		check(t, build.Run())
		for _, id := range []string{plain.GetId(), opted.GetId()} {
			f.ok("session", "cp", client, id+":/tmp/fetchsvid")
		}
		equal(t, "its SVIDs", f.exec(opted.GetId(), "/tmp/fetchsvid"), opted.GetSpiffeId()+"/dest/tickets\n")
		address := strings.TrimSpace(f.exec(opted.GetId(), "echo $SPIFFE_ENDPOINT_SOCKET"))
		f.start("", "session", "exec", plain.GetId(), "--", "env", "SPIFFE_ENDPOINT_SOCKET="+address, "/tmp/fetchsvid").exits(1).says("connection refused")

		next := watchSVIDs(t, endpointOf(opted.GetId()))
		count, err := next()
		check(t, err)
		equal(t, "SVIDs", count, 1)
		applyOpted(f, "tickets/read, wiki/read", false)
		for count == 1 {
			count, err = next()
			check(t, err)
		}
		f.start("", "session", "exec", opted.GetId(), "--", "/tmp/fetchsvid").exits(1).says("no longer has workload_api")
	})

	f.run("a stop ends open streams", func(t *testing.T, f *fleet) {
		ends := func(how string, stop func()) {
			var next func() (int, error)
			testkit.Eventually(t, func() (err error) {
				next = watchSVIDs(t, endpoint)
				_, err = next()
				return err
			})
			stop()
			var err error
			for err == nil {
				_, err = next()
			}
			wantStatus(t, how, err, codes.PermissionDenied)
		}
		ends("a pause", func() { f.stopScope("pool", "pause", "initech/plain") })
		_, err := watchSVIDs(t, endpoint)()
		wantStatus(t, "a new stream while paused", err, codes.PermissionDenied)
		f.stopScope("pool", "resume", "initech/plain")

		ends("the end of the lease", func() { f.kill("server-1") })
		f.restart("server-1")
		f.kill("node-1")
		f.restart("node-1")

		ends("a revoke", func() {
			// One that never says a word must not keep the session from being destroyed.
			silent, err := net.Dial("unix", strings.TrimPrefix(endpoint, "unix://"))
			check(t, err)
			defer silent.Close()
			f.stopScope("session", "revoke", plain.GetId())
		})
		f.refused("no session", "identity", "socket", plain.GetId())
	})
}
