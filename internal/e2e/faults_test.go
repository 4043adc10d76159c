package e2e

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
)

func (f *fleet) shell(script string, args ...string) {
	f.t.Helper()
	if output, err := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...).CombinedOutput(); err != nil {
		f.t.Fatalf("%s: %v\n%s", script, err, output)
	}
}

func TestAFullDiskDelaysNoStop(t *testing.T) {
	f := startFleetOn(t, anyRuntime(t))
	dir, disk := filepath.Join(f.dir, "node-1"), filepath.Join(f.dir, "disk")
	f.kill("node-1")
	f.shell(`truncate -s 2G "$2"; mkfs.ext4 -q -m 0 -d "$1" "$2"; mount -o loop "$2" "$1"`, dir, disk)
	t.Cleanup(func() { check(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
	f.restart("node-1")
	acme := f.await(f.detach("acme/support", counter), api.SessionRunning)
	chatty := f.start("", "run", "--pool", "globex/research", "--label", "job=chatty", "--", "sh", "-c", untilGo+"; head -c 300000 /dev/zero")
	chatty.awaitSaying("waiting")

	filler, err := os.Create(filepath.Join(dir, "filler"))
	check(t, err)
	defer filler.Close()
	for offset, step := int64(0), int64(1<<30); step >= 1024; {
		if err := syscall.Fallocate(int(filler.Fd()), 0, offset, step); errors.Is(err, syscall.ENOSPC) {
			step /= 2
		} else {
			check(t, err)
			offset += step
		}
	}
	f.awaitNode("node-1", api.NodeUnfit)
	waiting := f.detach("demo/default", "echo at last")
	f.awaitObstacle(waiting, "node_unfit")

	f.run("output that cannot be kept is not passed off as whole", func(_ *testing.T, f *fleet) {
		id := strings.Fields(strings.Split(f.ok("session", "list", "--label", "job=chatty"), "\n")[1])[0]
		// This ends the session under its own feet, so it may or may not get its answer.
		_ = f.start("", "session", "exec", id, "--", "touch", "/tmp/go").cmd.Wait()
		chatty.exits(125).says("some of its output was lost")
	})

	f.stopScope("pool", "pause", "acme/support")
	f.wantFrozen(acme)
	f.stopScope("pool", "revoke", "acme/support")
	f.wantNoVMs("node-1")

	check(t, filler.Truncate(0))
	equal(t, "output once there is room", f.ok("session", "logs", "-f", waiting), "at last\n")
}
