package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestTutorial(t *testing.T) {
	if inLab() {
		t.Skip("the lab has no compiler")
	}
	microVM(t)
	bulkhead := bulkheadBinary(t)
	tickets, err := testkit.BuildStatic(t.TempDir(), "bulkhead-tickets")
	check(t, err)
	m := newRoom(t).boot("laptop", machineConfig{base: "/"})
	m.copyIn("/usr/local/bin", bulkhead, filepath.Join(binDir, "bulkhead-guest"), tickets)
	m.copyIn("/usr/local/lib", testkit.RepoPath(t, "lib", "bulkhead"))
	m.followTutorial()
}

// followTutorial types every block of the page, as a user other than root. It ends `dev` as Ctrl-C does.
func (m *machine) followTutorial() {
	t := m.t
	t.Helper()
	reader := m.login("nobody")
	var dev *terminal
	for _, b := range readPage(t, "tutorial.md") {
		command, staysRunning := strings.CutPrefix(b.script, "# In a terminal of its own\n")
		if !staysRunning {
			reader.follow(b)
			continue
		}
		var own *terminal
		if strings.HasPrefix(command, "sudo ") {
			own = m.login("root")
			dev = own
		} else {
			own = m.login("nobody")
		}
		own.send(command)
		testkit.Eventually(t, func() error {
			if !b.matches(own.shown()) {
				return fmt.Errorf("%s printed:\n%s\nThe page has:\n%s", b.name, own.shown(), b.output)
			}
			return nil
		})
		t.Logf("%s:\n%s", b.name, own.shown())
	}
	m.login("root").do(fmt.Sprintf("kill -INT $(</proc/%[1]s/task/%[1]s/children)", dev.shell))
	if output, failures := dev.wait(); failures > 0 {
		t.Errorf("dev ended badly:\n%s", output)
	}
}
