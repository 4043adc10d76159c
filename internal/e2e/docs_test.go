package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// The manual offers tests as its evidence, so a renamed one must not leave a claim with nothing behind it.
func TestTheManualNamesOnlyTestsThatExist(t *testing.T) {
	grep := exec.Command("grep", "-rhoE", "--include=*_test.go", "--exclude-dir=.*", `^func Test\w+\(`, testkit.RepoPath(t))
	declared, err := grep.Output()
	check(t, err)
	pages, err := filepath.Glob(testkit.RepoPath(t, "docs", "*.md"))
	check(t, err)
	mention, mentions := regexp.MustCompile("`(Test[A-Z]\\w+)`"), 0
	for _, page := range pages {
		text, err := os.ReadFile(page)
		check(t, err)
		for _, name := range mention.FindAllStringSubmatch(string(text), -1) {
			mentions++
			if !strings.Contains(string(declared), "func "+name[1]+"(") {
				t.Errorf("%s names %s, which does not exist", filepath.Base(page), name[1])
			}
		}
	}
	if mentions == 0 {
		t.Error("the manual names no test")
	}
}
