package cli

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// surfaceOf has a line for each thing that a script can depend on: the commands and their aliases, the numbers of
// arguments up to three that each takes, and the flags with their types.
func surfaceOf(cmd *cobra.Command, flagsOf func(*cobra.Command) *pflag.FlagSet) []string {
	path := cmd.CommandPath()
	lines := []string{path}
	for _, alias := range cmd.Aliases {
		lines = append(lines, path+" alias "+alias)
	}
	for count := range 4 {
		if !cmd.HasSubCommands() && cmd.ValidateArgs(slices.Repeat([]string{"x"}, count)) == nil {
			lines = append(lines, fmt.Sprint(path, " takes ", count))
		}
	}
	flagsOf(cmd).VisitAll(func(flag *pflag.Flag) {
		lines = append(lines, fmt.Sprintf("%s --%s %s", path, flag.Name, flag.Value.Type()))
		if flag.Shorthand != "" {
			lines = append(lines, fmt.Sprintf("%s -%s is --%s", path, flag.Shorthand, flag.Name))
		}
	})
	for _, child := range cmd.Commands() {
		lines = append(lines, surfaceOf(child, flagsOf)...)
	}
	return lines
}

func TestReleasedCommandsAndFlagsRemain(t *testing.T) {
	path := testkit.RepoPath(t, "internal", "compat", "baseline", "cli.txt")
	root := newApp().rootCommand()
	offered := surfaceOf(root, (*cobra.Command).LocalFlags)
	if os.Getenv("BULKHEAD_BASELINE") != "" {
		must(t, os.WriteFile(path, []byte(strings.Join(offered, "\n")+"\n"), 0o644))
	}
	// A flag may move up to a parent.
	offered = append(offered, surfaceOf(root, (*cobra.Command).InheritedFlags)...)
	released, err := os.ReadFile(path)
	must(t, err)
	for line := range strings.SplitSeq(strings.TrimSpace(string(released)), "\n") {
		if !slices.Contains(offered, line) {
			t.Errorf("the last release offered %q, so it must stay; see docs/compatibility.md", line)
		}
	}
}
