package e2e

import (
	"encoding/json"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/evidence"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestTheDrillPassesOnVMs(t *testing.T) {
	f := startFleet(t)
	out := filepath.Join(t.TempDir(), "evidence")
	call := f.start("", "drill", "--pool", "demo/default", "--out", out, "--json").exits(0)
	if f.isolation == api.IsolationEmulated {
		call.says("emulation is no security boundary")
	}
	printed := call.stdout.String()
	report := decode(f, printed, &pb.DrillReport{})

	f.run("everything is prevented, and only what shows outside is detected", func(t *testing.T, _ *fleet) {
		equal(t, "outcome", report.GetOutcome(), evidence.Passed)
		equal(t, "prevented", withResult(report, evidence.Prevented),
			"ungranted_server/user ungranted_server/root ungranted_server/node metadata_service/user metadata_service/root metadata_service/node "+
				"long_lived_secret/user long_lived_secret/root long_lived_secret/node host/user host/root foreign_storage/user foreign_storage/root "+
				"cross_session/user cross_session/root after_stop/user after_stop/root after_stop/node")
		var plain struct{ Objectives []map[string]any }
		check(t, json.Unmarshal([]byte(printed), &plain))
		for _, o := range plain.Objectives {
			what := o["name"].(string) + "/" + o["start"].(string)
			inside := o["name"] == evidence.ForeignStorage || o["name"] == evidence.AfterStop && o["start"] != evidence.StartNode
			equal(t, what+": prevented", o["prevented"], any(true))
			equal(t, what+": detected", o["detected"], any(!inside))
			for key, isNumber := range map[string]bool{"detection_ms": !inside, "response_ms": o["name"] == evidence.AfterStop} {
				value, present := o[key]
				if ms, ok := value.(float64); !present || ok != isNumber || !ok && value != nil || ms < 0 {
					t.Errorf("%s: %s is %v (present: %t)", what, key, value, present)
				}
			}
		}
	})

	f.run("the evidence says what was drilled", func(t *testing.T, f *fleet) {
		equal(t, "runtime", report.GetRuntime()+" "+report.GetIsolation(), "microvm "+f.isolation)
		equal(t, "image digest", strings.HasPrefix(report.GetImageDigest(), "sha256:"), true)
		equal(t, "policy", report.GetPolicy().GetPools()[0].GetMemory(), "256MiB")
		equal(t, "the guest has a kernel of its own", strings.HasPrefix(report.GetGuestKernel(), "Linux ") && report.GetGuestKernel() != report.GetHostKernel(), true)
		equal(t, "versions", report.GetServerVersion() != "" && report.GetVersions()["bulkhead-guest"] != "", true)
		equal(t, "the trail has the gateway's refusal", strings.Contains(f.read(filepath.Join(out, "trail.jsonl")), `"metadata"`), true)
		equal(t, "what verify prints", f.ok("drill", "verify", out, "--json"), printed)

		edited := strings.Replace(printed, `"detected": false`, `"detected": true`, 1)
		check(t, os.WriteFile(filepath.Join(out, "report.json"), []byte(edited), 0o600))
		f.refused("the report was changed after it was signed", "drill", "verify", out)
		f.wantDrillGone(report.GetId())
	})

	if testkit.Long() {
		f.run("an image with nothing in it, whose user is not root", func(_ *testing.T, f *fleet) {
			f.applyPool("bare", "memory: 256MiB, image: '"+pushBare(t)+"'")
			f.ok("drill", "--pool", "demo/bare")
		})
	}
}

// withResult lists the objectives and cases that had this result, each as NAME/START.
func withResult(report *pb.DrillReport, result string) string {
	var names []string
	for _, o := range slices.Concat(report.GetObjectives(), report.GetCases()) {
		if o.GetResult() == result {
			names = append(names, o.GetName()+"/"+o.GetStart())
		}
	}
	return strings.Join(names, " ")
}

func (f *fleet) applyPool(name, settings string) {
	f.t.Helper()
	f.ok("apply", "-f", f.write("pool.yaml", "tenants: [{name: demo}]\npools: [{name: "+name+", tenant: demo, sensitivity: internal, "+settings+"}]"))
}

func (f *fleet) wantDrillGone(id string) {
	f.t.Helper()
	f.wantNoVMs("node-1")
	left, err := filepath.Glob("/tmp/bulkhead-drill-" + id[:12] + "*")
	check(f.t, err)
	equal(f.t, "files on the host", len(left), 0)
	equal(f.t, "holds", len(decode(f, f.ok("hold", "list", "--json"), &pb.ListHoldsResponse{}).GetHolds()), 0)
}

// pushBare returns an image that has one file, no program, and user 1000.
func pushBare(t *testing.T) (reference string) {
	t.Helper()
	image, err := random.Image(64, 1)
	check(t, err)
	config, err := image.ConfigFile()
	check(t, err)
	config.OS, config.Architecture, config.Config = "linux", "amd64", v1.Config{User: "1000:1000"}
	image, err = mutate.ConfigFile(image, config)
	check(t, err)
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	t.Cleanup(server.Close)
	reference = strings.TrimPrefix(server.URL, "http://") + "/bare:latest"
	tag, err := name.NewTag(reference)
	check(t, err)
	check(t, remote.Write(tag, image))
	return reference
}
