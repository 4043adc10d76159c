package dev

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// The daemons' directories, which are most of a dev fleet's, have samples of their own.
func TestSampleOfADirectory(t *testing.T) {
	want := Env{Addr: "https://203.0.113.1:7400,https://203.0.113.2:7400", Token: "throwaway", CACert: "it's here/ca.pem"}
	testkit.Samples(t, "dir", layoutVersion, func(t *testing.T, dir string) {
		if err := want.write(dir); err != nil {
			t.Fatal(err)
		}
	}, func(t *testing.T, dir string) {
		if got, err := ReadEnv(dir); got != want {
			t.Errorf("got %+v and %v, want %+v", got, err, want)
		}
		f := &fleet{Config: Config{Dir: dir}}
		unlock, err := f.lockDir()
		if err != nil {
			t.Fatal(err)
		}
		unlock()
		if err := os.WriteFile(filepath.Join(dir, "layout"), fmt.Append(nil, layoutVersion+1), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := f.lockDir(); !strings.Contains(fmt.Sprint(err), "run the release that wrote it") {
			t.Errorf("a later layout gave %v", err)
		}
	})
}
