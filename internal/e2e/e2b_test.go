package e2e

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// sdkPatience only ends a script that would otherwise hang.
const sdkPatience = 8 * time.Minute

// installedForE2B returns the path of something that scripts/setup has fetched.
func installedForE2B(t *testing.T, name string) string {
	t.Helper()
	path := testkit.RepoPath(t, ".cache", "e2b", name)
	if _, err := os.Stat(path); err != nil {
		testkit.Missing(t, "%s; run scripts/setup test", path)
	}
	return path
}

// inShell runs a program as a user would, who has only read the fleet's env file.
func (f *fleet) inShell(env []string, args ...string) {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), sdkPatience)
	defer cancel()
	cmd := exec.CommandContext(ctx, "sh", append([]string{"-c", `. "$0" && exec "$@"`, filepath.Join(f.dir, "env")}, args...)...)
	cmd.Env = append([]string{"PATH=" + filepath.Dir(f.binary) + ":" + os.Getenv("PATH"), "HOME=" + os.Getenv("HOME"), "GORACE=atexit_sleep_ms=0"}, env...)
	cmd.Stdout, cmd.Stderr = f.t.Output(), f.t.Output()
	check(f.t, cmd.Run())
}

func TestTheE2BSDKs(t *testing.T) {
	t.Parallel()
	f := startFleet(t)

	t.Run("Python", func(t *testing.T) {
		f.in(t).inShell([]string{"PYTHONPATH=" + installedForE2B(t, "python")}, testkit.NeedCommand(t, "python3"), "testdata/e2b/sdk_test.py")
	})

	t.Run("JavaScript", func(t *testing.T) {
		f := f.in(t)
		// A module finds its packages only beside itself.
		script := f.write("sdk.test.mjs", f.read("testdata/e2b/sdk.test.mjs"))
		check(t, os.Symlink(installedForE2B(t, "js/node_modules"), filepath.Join(filepath.Dir(script), "node_modules")))
		f.inShell(nil, installedForE2B(t, "node"), "--test-reporter=spec", script)
	})
}

// The page promises that each call which it lists as supported is tested, at the versions that it names.
func TestTheE2BPageListsWhatIsTested(t *testing.T) {
	read := func(path string) string {
		content, err := os.ReadFile(path)
		check(t, err)
		return string(content)
	}
	page := read(testkit.RepoPath(t, "docs", "e2b.md"))
	for file, pin := range map[string]string{"requirements.txt": `\ne2b==(\S+)`, "package.json": `"e2b": "(\S+)"`} {
		if version := regexp.MustCompile(pin).FindStringSubmatch(read("testdata/e2b/" + file))[1]; !strings.Contains(page, "`e2b` "+version) {
			t.Errorf("the page does not name version %s, which %s pins", version, file)
		}
	}

	_, supported, _ := strings.Cut(page, "\n## Supported\n")
	supported, _, _ = strings.Cut(supported, "\n## ")
	scripts := []string{read("testdata/e2b/sdk_test.py"), read("testdata/e2b/sdk.test.mjs")}
	rows := regexp.MustCompile("(?m)^\\| (`[^|]*)\\| ([^|]*)\\|").FindAllStringSubmatch(supported, -1)
	for _, row := range rows {
		for i, script := range scripts {
			for _, call := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(row[i+1], -1) {
				if !regexp.MustCompile(`\b` + regexp.QuoteMeta(call[1]) + `\(`).MatchString(script) {
					t.Errorf("no test calls %s", call[1])
				}
			}
		}
	}
	if len(rows) == 0 {
		t.Error("the page lists no supported call")
	}
}
