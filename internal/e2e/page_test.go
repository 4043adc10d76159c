package e2e

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// block is one of a page's `sh` blocks, with the `text` block that shows its output, if one follows.
type block struct {
	// name is the section and the block's number in it, as in "Back up 2".
	name           string
	script, output string
}

func readPage(t *testing.T, name string) (blocks []block) {
	t.Helper()
	page, err := os.ReadFile(testkit.RepoPath(t, "docs", name))
	check(t, err)
	for _, section := range strings.Split(string(page), "\n## ")[1:] {
		heading, _, _ := strings.Cut(section, "\n")
		for i, rest := range strings.Split(section, "```sh\n")[1:] {
			b := block{name: fmt.Sprint(heading, " ", i+1)}
			b.script, rest, _ = strings.Cut(rest, "```")
			_, rest, _ = strings.Cut(rest, "```text\n")
			b.output, _, _ = strings.Cut(rest, "```")
			blocks = append(blocks, b)
		}
	}
	if len(blocks) == 0 {
		t.Fatalf("%s has no commands", name)
	}
	return blocks
}

// varying matches what differs from one run to the next.
var varying = regexp.MustCompile(strings.Join([]string{
	`\b[a-z]{1,3}-[a-z0-9]{10,}\b`,                          // ids
	`(\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(\.\d+)?(Z| UTC)?`, // times
	`\b(\d+(\.\d+)?(µs|ms|s|m|h|d))+\b`,                     // durations
	`:\d{5}\b`,                                              // free ports
	`\b(kvm|emulated|leader|follower)\b`,
}, "|"))

// matches compares output with the page's, apart from spacing and what varies. On the page, "..."
// stands for any text within a line or, alone, for any lines.
func (b block) matches(output string) bool {
	steady := func(line string) string {
		return strings.Join(strings.Fields(varying.ReplaceAllString(line, "~")), " ")
	}
	var pattern, got strings.Builder
	for line := range strings.Lines(b.output) {
		if line = steady(line); line == "..." {
			pattern.WriteString(`(.*\n)*`)
		} else if line != "" {
			pattern.WriteString(strings.ReplaceAll(regexp.QuoteMeta(line), `\.\.\.`, ".*") + "\n")
		}
	}
	for line := range strings.Lines(output) {
		if line = steady(line); line != "" {
			got.WriteString(line + "\n")
		}
	}
	return b.output == "" || regexp.MustCompile(`\A`+pattern.String()+`\z`).MatchString(got.String())
}

var onlyLooks = regexp.MustCompile(`\A(#.*\n|bulkhead \w+ (list|members|search|timeline|logs)\b.*\n)+\z`)

// follow types a block. Only its commands that are marked "# fails" may fail, and they must. A reader
// is slower than a test, so a block that only looks is repeated until it shows what the page does.
func (term *terminal) follow(b block) {
	term.t.Helper()
	testkit.Eventually(term.t, func() error {
		term.send(b.script)
		output, failures := term.wait()
		if failures == strings.Count(b.script, "# fails") && b.matches(output) {
			term.t.Logf("%s, on %s:\n%s", b.name, term.name, output)
			return nil
		}
		err := fmt.Errorf("%s, on %s: %d commands failed, and it printed:\n%s\nThe page has:\n%s", b.name, term.name, failures, output, b.output)
		if !onlyLooks.MatchString(b.script) {
			term.t.Fatal(err)
		}
		return err
	})
}

func TestAPagesOutputIsComparedInAllButWhatVaries(t *testing.T) {
	page := block{output: "s-zswmuhuyxlqjwb6h  paused  12ms\n...\nrefused ... 403\n"}
	for output, want := range map[string]bool{
		"s-aaaaaaaaaaa2 paused 1.5s\nrefused with 403\n":           true,
		"s-aaaaaaaaaaa2 paused 1.5s\none\ntwo\nrefused with 403\n": true,
		"s-aaaaaaaaaaa2 running 1.5s\nrefused with 403\n":          false,
		"s-aaaaaaaaaaa2 paused 1.5s\nrefused with 502\n":           false,
		"s-aaaaaaaaaaa2 paused 1.5s\nrefused with 403\nmore\n":     false,
		"": false,
	} {
		equal(t, fmt.Sprintf("%q matches", output), page.matches(output), want)
	}
}
