package cli

import (
	"context"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (f *fakeFleet) Apply(_ context.Context, request *pb.ApplyRequest) (*pb.FleetChanges, error) {
	changes := &pb.FleetChanges{DryRun: request.DryRun}
	f.update(func() {
		if !proto.Equal(f.spec, request.Fleet) {
			changes.Changes = []*pb.Change{
				{Action: "create", Kind: "pool", Name: "acme/a", Fields: []*pb.FieldChange{{Field: "vcpus", New: "1"}}},
				{Action: "update", Kind: "tenant", Name: "acme", Fields: []*pb.FieldChange{{Field: "quota.cores", New: "0"}}},
			}
		}
		if !request.DryRun {
			f.spec = request.Fleet
		}
	})
	return changes, nil
}

func (f *fakeFleet) GetFleet(context.Context, *pb.GetFleetRequest) (*pb.Fleet, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.spec, nil
}

func (f *fakeFleet) DeleteTenant(_ context.Context, request *pb.DeleteTenantRequest) (*pb.FleetChanges, error) {
	return &pb.FleetChanges{Changes: []*pb.Change{{Action: "delete", Kind: "tenant", Name: request.Tenant}}}, nil
}

func (f *fakeFleet) CreateJoinToken(context.Context, *pb.CreateJoinTokenRequest) (*pb.JoinToken, error) {
	return &pb.JoinToken{Token: "join-me"}, nil
}

func (f *fakeFleet) ListNodes(context.Context, *pb.ListNodesRequest) (*pb.ListNodesResponse, error) {
	return &pb.ListNodesResponse{Nodes: []*pb.Node{{
		Name: "n1", State: "ready", Partition: &pb.Partition{Sensitivity: "internal", Tenancy: "claimable"}, ClaimedBy: "acme",
		Isolation: "kvm", Cores: 4, FreeCores: 3, MemoryMib: 2048, FreeMemoryMib: 1920, Sessions: 1,
	}}}, nil
}

func fleetFile(image string) string {
	return strings.ReplaceAll(`tenants: [{name: acme, quota: {cores: 0}}]
pools:
  - {name: a, tenant: acme, sensitivity: internal, vcpus: 1, memory: 128Mi, image: "IMAGE"}
  - {name: b, tenant: acme, sensitivity: internal, vcpus: 1, memory: 128Mi, image: "IMAGE"}
`, "IMAGE", image)
}

func TestValidateNeedsNoFleet(t *testing.T) {
	s := newShell(t)
	s.write("fleet.yaml", fleetFile("builtin:busybox"))
	s.command("validate -f fleet.yaml").exits(0).prints("Valid: 1 tenant, 0 destinations, 2 pools\n")

	normalised := s.command("validate -f fleet.yaml --json").exits(0).stdout.String()
	contains(t, normalised, `"memory": "128MiB"`)
	s.command("validate -f - --json").input(normalised).exits(0).prints(normalised)

	s.write("bad.yaml", strings.ReplaceAll(fleetFile("builtin:busybox"), "128Mi", "512"))
	s.command("validate -f bad.yaml").exits(1, "bulkhead: bad.yaml:3: ", "\nbulkhead: bad.yaml:4: ").prints("")
}

func TestApplyPinsEachImageOnceAndShowsTheChanges(t *testing.T) {
	f := newFakeFleet(t)
	var lookups atomic.Int32
	images := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, "/manifests/v1") {
			lookups.Add(1)
		}
		images.ServeHTTP(w, r)
	}))
	defer server.Close()
	reference := server.Listener.Addr().String() + "/agent:v1"
	tag, err := name.NewTag(reference)
	must(t, err)
	image, err := random.Image(1, 1)
	must(t, err)
	must(t, remote.Write(tag, image, remote.WithTransport(server.Client().Transport)))
	digest, err := image.Digest()
	must(t, err)
	f.write("fleet.yaml", fleetFile(reference))

	lookups.Store(0)
	f.command("apply -f fleet.yaml --dry-run --prune").exits(0).prints(`+ pool acme/a
    vcpus: 1
~ tenant acme
    quota.cores: (none) -> 0

Dry run, nothing was changed: 1 to create, 1 to update, 0 to delete
`)
	equal(t, lookups.Load(), 1)
	request := awaitRequest[*pb.ApplyRequest](f)
	equal(t, request.Prune, true)
	for _, pool := range request.Fleet.Pools {
		equal(t, pool.Image, reference+"@"+digest.String())
	}

	contains(t, f.command("apply -f fleet.yaml").exits(0).stdout.String(), "1 created, 1 updated")
	shown := f.command("fleet show --json").exits(0).stdout.String()
	f.command("apply -f -").input(shown).exits(0).prints("No changes\n")
	contains(t, f.command("fleet show").exits(0).stdout.String(), "acme    unlimited     unlimited  0  ", "acme/b  internal")
	f.command("pool list --tenant other --json").exits(0).prints("{\n  \"pools\": []\n}\n")
}

func TestDeleteAsksOnlyOnATerminal(t *testing.T) {
	f := newFakeFleet(t)
	f.command("tenant delete acme --cascade").typing("").exits(1, "with its pools and destinations?", "nothing was changed")
	equal(t, len(requestsOf[*pb.DeleteTenantRequest](f)), 0)
	f.command("tenant delete acme").typing("y").exits(0)
	f.command("tenant delete acme --yes").typing("n").exits(0)
	contains(t, f.command("tenant delete acme --cascade").exits(0).stdout.String(), "- tenant acme\n")
	equal(t, awaitRequest[*pb.DeleteTenantRequest](f).Cascade, true)
}

func TestNodeTokenAndList(t *testing.T) {
	f := newFakeFleet(t)
	f.command("node token --partition restricted:acme --ttl 5m --max-cpus 8 --max-memory 2Gi").exits(0).prints("join-me\n")
	equal(t, awaitRequest[*pb.CreateJoinTokenRequest](f), &pb.CreateJoinTokenRequest{
		Partition: &pb.Partition{Sensitivity: "restricted", Tenancy: "acme"}, Ttl: durationpb.New(5 * time.Minute), MaxCpus: 8, MaxMemoryMib: 2048, Nodes: 1,
	}, protocmp.Transform())
	contains(t, f.command("node list").exits(0).stdout.String(), "n1    ready  internal:claimable (by acme)  kvm        3 of 4      1920MiB of 2GiB")
}

func TestNodeTopology(t *testing.T) {
	s := newShell(t)
	for _, cpu := range []string{"cpu0", "cpu1"} {
		s.write("sys/devices/system/cpu/"+cpu+"/topology/thread_siblings_list", "0-1\n")
		s.write("sys/devices/system/cpu/"+cpu+"/topology/core_siblings_list", "0-1\n")
	}
	var got any
	must(t, json.Unmarshal([]byte(s.command("node topology --sysroot . --json").exits(0).stdout.String()), &got))
	compact, err := json.Marshal(got)
	must(t, err)
	equal(t, string(compact), `{"cpus":[{"core":0,"cpu":0,"l3":null,"numa":null,"socket":0},{"core":0,"cpu":1,"l3":null,"numa":null,"socket":0}]}`)
	s.command("node topology --sysroot sys").exits(1, "cannot read the CPU topology")
}
