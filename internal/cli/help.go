package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// maxHelpColumns keeps lines readable in a wide window.
const maxHelpColumns = 120

func (a *app) helpCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "help [COMMAND...]",
		Short:   "Show what a command does, as --help would",
		Example: "  bulkhead help session exec",
		ValidArgsFunction: func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
			var names []string
			if parent, rest, _ := cmd.Root().Find(args); len(rest) == 0 {
				for _, child := range visibleCommands(parent) {
					names = append(names, child.Name())
				}
			}
			return matching(names, prefix), cobra.ShellCompDirectiveNoFileComp
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			topic, rest, _ := cmd.Root().Find(args)
			if len(rest) > 0 {
				return unknownCommand(topic, rest[0])
			}
			return topic.Help()
		},
	}
}

func (a *app) printHelp(cmd *cobra.Command, _ []string) {
	columns := maxHelpColumns
	if isTerminal(a.stdout) {
		columns = min(columns, int(a.terminalSize().Columns))
	}
	var text strings.Builder
	fmt.Fprintf(&text, "%s\n\nUsage:\n  %s\n", description(cmd), strings.Join(usageLines(cmd), "\n  "))
	if len(cmd.Aliases) > 0 {
		fmt.Fprintf(&text, "\nAlso called: %s\n", strings.Join(cmd.Aliases, ", "))
	}
	for _, group := range append(slices.Clone(cmd.Groups()), &cobra.Group{Title: "Commands"}) {
		var entries []entry
		for _, child := range visibleCommands(cmd) {
			if child.GroupID == group.ID {
				entries = append(entries, entry{child.Name(), child.Short})
			}
		}
		writeEntries(&text, group.Title, entries, columns)
	}
	writeEntries(&text, "Flags", flagEntries(cmd.LocalNonPersistentFlags()), columns)
	writeEntries(&text, "Flags of every command", flagEntries(cmd.Root().PersistentFlags()), columns)
	fmt.Fprintf(&text, "\nExamples:\n%s\n", cmd.Example)
	fmt.Fprint(a.stdout, text.String())
}

func visibleCommands(parent *cobra.Command) []*cobra.Command {
	return slices.DeleteFunc(slices.Clone(parent.Commands()), func(cmd *cobra.Command) bool { return cmd.Hidden })
}

func description(cmd *cobra.Command) string { return cmp.Or(cmd.Long, cmd.Short+".") }

func usageLines(cmd *cobra.Command) (lines []string) {
	if cmd.Annotations[onlyGroups] == "" {
		lines = append(lines, cmd.Parent().CommandPath()+" "+cmd.Use)
	}
	if cmd.HasSubCommands() {
		lines = append(lines, cmd.CommandPath()+" COMMAND")
	}
	return lines
}

// An entry of a list in the help is a command or a flag, and what it does.
type entry struct{ name, meaning string }

// writeEntries wraps each meaning in a column of its own, or below its name where the window is narrow.
func writeEntries(text *strings.Builder, title string, entries []entry, columns int) {
	if len(entries) == 0 {
		return
	}
	const margin = "  "
	indent := 0
	for _, e := range entries {
		indent = max(indent, len(margin+e.name+margin))
	}
	indent = min(indent, columns/3)
	fmt.Fprintf(text, "\n%s:\n", title)
	for _, e := range entries {
		line := margin + e.name + " "
		for i, word := range strings.Fields(e.meaning) {
			if i == 0 && len(line) >= indent || i > 0 && len(line)+len(" "+word) >= columns {
				text.WriteString(strings.TrimRight(line, " ") + "\n")
				line = ""
			}
			line = fmt.Sprintf("%-*s %s", indent-1, line, word)
		}
		text.WriteString(line + "\n")
	}
}

func flagEntries(flags *pflag.FlagSet) (entries []entry) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Hidden || flag.Name == "help" {
			return
		}
		name := strings.TrimSpace("--" + flag.Name + " " + placeholder(flag))
		if flag.Shorthand != "" {
			name = "-" + flag.Shorthand + ", " + name
		}
		_, meaning := pflag.UnquoteUsage(flag)
		if value := defaultOf(flag); value != "" {
			meaning += " (default: " + value + ")"
		}
		entries = append(entries, entry{name, meaning})
	})
	return entries
}

// placeholder names a flag's value: by the word that its usage has in backquotes, or else by its type or its own name.
func placeholder(flag *pflag.Flag) string {
	switch name, _ := pflag.UnquoteUsage(flag); name {
	case "string", "strings":
		return strings.ToUpper(flag.Name)
	case "int", "uint", "uint32":
		return "N"
	case "directory":
		return "DIR"
	default:
		return strings.ToUpper(name)
	}
}

var zeroUnits = strings.NewReplacer("h0m0s", "h", "m0s", "m")

func defaultOf(flag *pflag.Flag) string {
	switch value := strings.Trim(flag.DefValue, "[]"); {
	case value == "false" || value == "0" || value == "0s":
		return ""
	case flag.Value.Type() == "duration":
		return zeroUnits.Replace(value)
	default:
		return value
	}
}
