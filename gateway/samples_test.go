package gateway

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/enroltest"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func TestSampleOfAnEnrolment(t *testing.T) {
	testkit.Samples(t, "enrolment", enrolmentVersion, func(t *testing.T, dir string) {
		if err := saveEnrolment(filepath.Join(dir, enrolmentFile), enroltest.New(t, enrolmentVersion, true)); err != nil {
			t.Fatal(err)
		}
		testkit.MarkThrowaway(t, dir)
	}, func(t *testing.T, dir string) {
		path := filepath.Join(dir, enrolmentFile)
		stored, err := loadEnrolment(path)
		if err != nil {
			t.Fatal(err)
		}
		enroltest.Check(t, stored)
		if err := saveEnrolment(path, &wire.Enrolment{Version: enrolmentVersion + 1}); err != nil {
			t.Fatal(err)
		}
		if _, err := loadEnrolment(path); !strings.Contains(fmt.Sprint(err), "run the release that wrote it") {
			t.Errorf("a later version gave %v", err)
		}
	})
}
