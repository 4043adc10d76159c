package dev

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

func TestSplitGivesEachNodeWholeCores(t *testing.T) {
	var cpus []host.CPU
	for id := range 10 {
		cpus = append(cpus, host.CPU{ID: id, Core: id % 5})
	}
	shares, err := split(cpus, 1000, 2)
	if err != nil {
		t.Fatal(err)
	}
	got := fmt.Sprint(shares[0].cpus, shares[0].memoryMiB, shares[1].cpus, shares[1].memoryMiB)
	if want := "0-2,5-7 500 3-4,8-9 500"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if _, err := split(cpus, 1000, 6); err == nil {
		t.Error("five cores were split among six nodes")
	}
}

func TestTheShellAndTheCLIReadTheSameEnv(t *testing.T) {
	dir, want := t.TempDir(), Env{Addr: "https://127.0.0.1:1", Token: "bh_x", CACert: "/it's a $dir/ca.pem", E2BURL: "http://127.0.0.1:2"}
	if err := want.write(dir); err != nil {
		t.Fatal(err)
	}
	if got, err := ReadEnv(dir); got != want {
		t.Errorf("read %+v (%v), want %+v", got, err, want)
	}
	got, err := exec.Command("sh", "-c", `. "$0" && printf %s "$BULKHEAD_CACERT"`, filepath.Join(dir, envFile)).Output()
	if string(got) != want.CACert {
		t.Errorf("the shell read %q (%v), want %q", got, err, want.CACert)
	}
}
