package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

var (
	codeBlock       = regexp.MustCompile("(?s)```.*?```")
	codeSpan        = regexp.MustCompile("`[^`]*`")
	markdownHeading = regexp.MustCompile(`(?m)^#+ (.*)$`)
	// notInAnchor is what GitHub leaves out when it makes a heading's anchor.
	notInAnchor  = regexp.MustCompile(`[^\pL\pN _-]`)
	markdownLink = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	// pageMention is how error messages, alerts, units and comments name a page.
	pageMention = regexp.MustCompile(`docs/[\w-]+\.md(#[\w-]+)?`)
)

// linksOf leaves out links to other sites.
func linksOf(page string) (targets []string) {
	prose := codeSpan.ReplaceAllString(codeBlock.ReplaceAllString(page, ""), "")
	for _, match := range markdownLink.FindAllStringSubmatch(prose, -1) {
		if !strings.Contains(match[1], "://") {
			targets = append(targets, match[1])
		}
	}
	return targets
}

func anchorsOf(page string) (anchors []string) {
	for _, match := range markdownHeading.FindAllStringSubmatch(codeBlock.ReplaceAllString(page, ""), -1) {
		anchors = append(anchors, strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return anchors
}

// anchorCache has the anchors of the pages that were read, by path.
type anchorCache map[string][]string

// resolve says why a target, which may end in #anchor, leads nowhere from dir.
func (c anchorCache) resolve(dir, target string) error {
	name, anchor, anchored := strings.Cut(target, "#")
	path := filepath.Join(dir, name)
	if _, err := os.Stat(path); err != nil || !anchored {
		return err
	}
	if c[path] == nil {
		page, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		c[path] = anchorsOf(string(page))
	}
	if !slices.Contains(c[path], anchor) {
		return fmt.Errorf("%s has no heading for #%s", name, anchor)
	}
	return nil
}

func TestEveryLinkAndMentionOfAPageLeadsSomewhere(t *testing.T) {
	root, anchors := testkit.RepoPath(t), anchorCache{}
	var links, mentions int
	check(t, fs.WalkDir(os.DirFS(root), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && (slices.Contains([]string{".git", ".cache", "bin", "lib", "dist"}, path) || entry.Name() == "node_modules") {
			return fs.SkipDir
		}
		if !entry.Type().IsRegular() {
			return nil
		}
		content, err := os.ReadFile(filepath.Join(root, path))
		for _, target := range pageMention.FindAllString(string(content), -1) {
			mentions++
			if err := anchors.resolve(root, target); err != nil {
				t.Errorf("%s names %s: %v", path, target, err)
			}
		}
		if filepath.Ext(path) != ".md" {
			return err
		}
		for _, target := range linksOf(string(content)) {
			links++
			if strings.HasPrefix(target, "#") {
				target = entry.Name() + target
			}
			if err := anchors.resolve(filepath.Join(root, filepath.Dir(path)), target); err != nil {
				t.Errorf("%s links to %s: %v", path, target, err)
			}
		}
		return err
	}))
	if links == 0 || mentions == 0 {
		t.Errorf("found %d links and %d mentions, so the search is broken", links, mentions)
	}
}

func TestTheManualsContentsListEveryPage(t *testing.T) {
	contents, err := os.ReadFile(testkit.RepoPath(t, "docs", "README.md"))
	check(t, err)
	listed := append(linksOf(string(contents)), "README.md")
	pages, err := filepath.Glob(testkit.RepoPath(t, "docs", "*.md"))
	check(t, err)
	for _, page := range pages {
		if name := filepath.Base(page); !slices.Contains(listed, name) {
			t.Errorf("docs/README.md does not link to %s", name)
		}
	}
}
