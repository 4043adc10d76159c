package nodeagent

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/enroltest"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

func TestSampleOfAnEnrolment(t *testing.T) {
	testkit.Samples(t, "enrolment", record.Version, func(t *testing.T, dir string) {
		if err := record.Save(layout{data: dir}.enrolment(), enroltest.New(t, record.Version, false)); err != nil {
			t.Fatal(err)
		}
		testkit.MarkThrowaway(t, dir)
	}, func(t *testing.T, dir string) {
		stored, err := (&agent{layout: layout{data: dir}}).enrol(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		enroltest.Check(t, stored)
	})
}

func TestALaterLayoutIsRefused(t *testing.T) {
	testkit.NeedRoot(t)
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "layout"), fmt.Append(nil, layoutVersion+1), 0o600); err != nil {
		t.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	err = Run(t.Context(), Config{DataDir: dir, Listener: listener, Servers: []string{listener.Addr().String()}})
	if !strings.Contains(fmt.Sprint(err), "run the release that wrote it") {
		t.Errorf("got %v", err)
	}
}
