package cli

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// shellToken is a word with its quotes, a comment, or an operator.
var shellToken = regexp.MustCompile(`#.*|(?:"[^"]*"|'[^']*'|[^\s"'|<>();&])+|[|<>();&\n]`)

// commandLines returns the arguments of each bulkhead command in a piece of shell. Nothing is expanded.
func commandLines(script string) (lines [][]string) {
	var words []string
	for _, token := range shellToken.FindAllString(strings.ReplaceAll(script, "\\\n", " ")+"\n", -1) {
		if !strings.ContainsAny(token[:1], "#|<>();&\n") {
			words = append(words, strings.NewReplacer(`"`, "", "'", "").Replace(token))
			continue
		}
		for len(words) > 0 && (words[0] == "sudo" || words[0] == "-E") {
			words = words[1:]
		}
		if len(words) > 0 && words[0] == "bulkhead" {
			lines = append(lines, words[1:])
		}
		words = nil
	}
	return lines
}

// parseOnly takes a command line through the real tree, and through every check before the command would run.
func parseOnly(args []string) (path string, err error) {
	root := (&app{stdout: io.Discard, stderr: io.Discard}).rootCommand()
	for cmd := range commandsUnder(root) {
		if cmd.Annotations[onlyGroups] == "" {
			cmd.RunE = func(*cobra.Command, []string) error { return nil }
		}
	}
	root.SetArgs(append([]string{}, args...))
	cmd, err := root.ExecuteC()
	return cmd.CommandPath(), err
}

func TestEveryCommandHasExamplesThatParse(t *testing.T) {
	for cmd := range commandsUnder(newApp().rootCommand()) {
		shown := false
		for _, args := range commandLines(cmd.Example) {
			path, err := parseOnly(args)
			if err != nil {
				t.Errorf("an example of %s, %q: %v", cmd.CommandPath(), args, err)
			}
			shown = shown || path == cmd.CommandPath() || cmd.Annotations[onlyGroups] != "" && strings.HasPrefix(path, cmd.CommandPath()+" ")
		}
		if cmd.Short == "" || !shown {
			t.Errorf("%s needs a Short, and an Example that runs it", cmd.CommandPath())
		}
	}
	for _, wrong := range []string{"pool puase a/b", "apply", "session exec s1 --bogus -- true", "node drain", "dev --lease soon"} {
		if _, err := parseOnly(commandLines("X=$(sudo bulkhead " + wrong + ") | cat")[0]); err == nil {
			t.Errorf("%q passes for an example", wrong)
		}
	}
}

func TestTheManualsCommandsParse(t *testing.T) {
	pages, err := filepath.Glob(testkit.RepoPath(t, "docs", "*.md"))
	must(t, err)
	for _, path := range append(pages, testkit.RepoPath(t, "README.md")) {
		page, err := os.ReadFile(path)
		must(t, err)
		for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllSubmatch(page, -1) {
			for _, args := range commandLines(string(block[1])) {
				args = slices.DeleteFunc(args, func(word string) bool { return word == "..." || word == "$FLAGS" })
				if _, err := parseOnly(args); err != nil {
					t.Errorf("%s, %q: %v", filepath.Base(path), args, err)
				}
			}
		}
	}
}

func TestHelp(t *testing.T) {
	s := newShell(t)
	help := s.command("session exec --help").exits(0).stdout.String()
	contains(t, help, "bulkhead session exec ID", "-w, --workdir DIR", "--token-file FILE", "Examples:\n  bulkhead session exec")
	s.command("help session exec").exits(0).prints(help)
	s.command("session exec s1 --help").exits(0).prints(help)
	s.command("help session exce").exits(2, "did you mean exec?")
	contains(t, s.command("node token -h").exits(0).stdout.String(), "can be used (default: 1h)\n", "Commands:\n  list ")
	s.command("--version").exits(0).prints(s.command("version").exits(0).stdout.String())
}

const generatedBelow = "<!-- `make generate` writes the rest of this page from the commands' help. -->\n"

func TestGeneratedReference(t *testing.T) {
	path := testkit.RepoPath(t, "docs", "cli.md")
	page, err := os.ReadFile(path)
	must(t, err)
	preface, _, found := strings.Cut(string(page), generatedBelow)
	if !found {
		t.Fatalf("%s lacks the line %q", path, generatedBelow)
	}
	var text strings.Builder
	root := newApp().rootCommand()
	text.WriteString(preface + generatedBelow + "\n## Commands\n")
	writeIndex(&text, root)
	for _, top := range visibleCommands(root) {
		for cmd := range commandsUnder(top) {
			writeReference(&text, cmd)
		}
	}
	testkit.Generated(t, path, text.String())
}

var inMarkdown = strings.NewReplacer("|", `\|`, "*", `\*`, "<", `\<`)

func referenceTitle(cmd *cobra.Command) string {
	return strings.TrimPrefix(cmd.CommandPath(), "bulkhead ")
}

func writeIndex(text *strings.Builder, root *cobra.Command) {
	text.WriteString("\n| Command | Does |\n|---|---|\n")
	for _, cmd := range visibleCommands(root) {
		fmt.Fprintf(text, "| [`%s`](#%[1]s) | %s |\n", cmd.Name(), inMarkdown.Replace(cmd.Short))
	}
}

func writeReference(text *strings.Builder, cmd *cobra.Command) {
	heading := "##"
	if cmd.Parent().HasParent() {
		heading = "###"
	}
	fmt.Fprintf(text, "\n%s %s\n\n", heading, referenceTitle(cmd))
	if cmd.Annotations[onlyGroups] != "" {
		fmt.Fprintln(text, inMarkdown.Replace(description(cmd)))
		return
	}
	fmt.Fprintf(text, "`%s`", usageLines(cmd)[0])
	if len(cmd.Aliases) > 0 {
		fmt.Fprintf(text, ", also called `%s`", strings.Join(cmd.Aliases, "` or `"))
	}
	// Markdown takes four spaces for a block that keeps its layout.
	fmt.Fprintf(text, "\n\n%s\n", strings.ReplaceAll(inMarkdown.Replace(description(cmd)), "\n  ", "\n    "))
	for i, flag := range flagEntries(cmd.LocalNonPersistentFlags()) {
		if i == 0 {
			text.WriteString("\n| Flag | Meaning |\n|---|---|\n")
		}
		fmt.Fprintf(text, "| `%s` | %s |\n", flag.name, inMarkdown.Replace(flag.meaning))
	}
	fmt.Fprintf(text, "\n```sh%s\n```\n", strings.ReplaceAll("\n"+cmd.Example, "\n  ", "\n"))
}
