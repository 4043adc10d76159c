package egress

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestSampleOfStandIns(t *testing.T) {
	lookUp := func(t *testing.T, dir, name, want string) {
		s, err := loadStandIns(dir)
		must(t, err)
		if got, err := s.addressOf(name, false); got.String() != want {
			t.Errorf("%s is at %v (%v), want %s", name, got, err, want)
		}
	}
	testkit.Samples(t, "names", 1, func(t *testing.T, dir string) {
		lookUp(t, dir, "a.test", "198.18.1.1")
		lookUp(t, dir, "b.test", "198.18.1.2")
	}, func(t *testing.T, dir string) {
		lookUp(t, dir, "c.test", "198.18.1.3")
		lookUp(t, dir, "b.test", "198.18.1.2")
	})
}
