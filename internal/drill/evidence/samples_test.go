package evidence

import (
	"crypto/x509"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestSampleOfAPackageOutlastsItsCA(t *testing.T) {
	longAgo, files := time.Date(2001, 1, 1, 0, 0, 0, 0, time.UTC), Files{"case.log": []byte("refused\n")}
	want := &pb.DrillReport{
		Version: Version, Id: "drill", Outcome: Passed, Pool: "acme/main", RecordedAt: timestamppb.New(longAgo), Files: files.Digests(),
		Objectives: []*pb.DrillObjective{{Name: Objectives[0], Start: StartRoot, Result: Prevented, Prevented: true}},
	}
	testkit.Samples(t, "package", Version, func(t *testing.T, dir string) {
		certificate, key, err := pki.NewCA(spiffeid.RequireTrustDomainFromString("fleet.test"), longAgo)
		must(t, err)
		ca, err := pki.LoadCA(certificate, key)
		must(t, err)
		signed, err := Sign(ca, want, longAgo)
		must(t, err)
		into := filepath.Join(dir, "evidence")
		must(t, errors.Join(Prepare(into), Write(into, signed, files), os.WriteFile(filepath.Join(dir, "ca.pem"), pki.EncodeCertificate(certificate), 0o600)))
	}, func(t *testing.T, dir string) {
		root, err := os.ReadFile(filepath.Join(dir, "ca.pem"))
		must(t, err)
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(root)
		got, _, err := Verify(filepath.Join(dir, "evidence"), roots)
		must(t, err)
		if got.Version = Version; !proto.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}
