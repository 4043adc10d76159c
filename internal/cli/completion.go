package cli

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

const (
	// completionTimeout is how long the Tab key may wait for a fleet.
	completionTimeout = time.Second
	maxCandidateBytes = 200
)

var shells = []string{"bash", "zsh", "fish"}

func (a *app) completionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "completion SHELL",
		Short: "Print a script that completes commands and names in bash, zsh or fish",
		Long: `Print a script that completes commands, flags and names in bash, zsh or fish.

Names come from the fleet, as far as your token may list them, and from the first 1,000 of each kind.
A fleet that has not answered within a second offers none. Bash needs the bash-completion package,
and zsh needs compinit to have run.`,
		Example: `  source <(bulkhead completion bash)    # in ~/.bashrc
  source <(bulkhead completion zsh)     # in ~/.zshrc
  bulkhead completion fish > ~/.config/fish/completions/bulkhead.fish`,
		Args: takes("SHELL"),
		RunE: func(cmd *cobra.Command, args []string) error {
			var script strings.Builder
			var err error
			switch args[0] {
			case "bash":
				err = cmd.Root().GenBashCompletionV2(&script, true)
			case "zsh":
				err = cmd.Root().GenZshCompletion(&script)
			case "fish":
				err = cmd.Root().GenFishCompletion(&script, true)
			default:
				return usagef("there is no script for %q; choose bash, zsh or fish", args[0])
			}
			if err != nil {
				return err
			}
			return a.print(map[string]string{"script": script.String()}, func(p *page) { p.text.WriteString(script.String()) })
		},
	}
}

// offer completes a flag with these words. It refuses no other, since a newer server may know more.
func offer(cmd *cobra.Command, flag string, words ...string) {
	// This fails for a flag that does not exist, which every run of every test would then show.
	if err := cmd.RegisterFlagCompletionFunc(flag, completeWords(words...)); err != nil {
		panic(err)
	}
}

func completeWords(words ...string) cobra.CompletionFunc {
	return func(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		return matching(words, typed), cobra.ShellCompDirectiveNoFileComp
	}
}

func completeFiles(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	return nil, cobra.ShellCompDirectiveDefault
}

func completeDirectories(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	return nil, cobra.ShellCompDirectiveFilterDirs
}

// matching returns the candidates for what has been typed, which may be the last of a list with commas.
func matching(candidates []string, typed string) (matches []string) {
	earlier := typed[:strings.LastIndex(typed, ",")+1]
	for _, candidate := range candidates {
		if strings.HasPrefix(earlier+candidate, typed) {
			matches = append(matches, earlier+candidate)
		}
	}
	return matches
}

// harmless is what a server may put in a command line. A shell expands what it is offered, and a dash would make a flag.
var harmless = regexp.MustCompile(`^[A-Za-z0-9][\w./-]*$`)

// completeNames offers what the fleet lists in time. Whatever goes wrong, it says nothing.
func (a *app) completeNames(list lister) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		// Even reading the token can block, if its file is a pipe.
		listed := make(chan []string, 1)
		go func() {
			var names []string
			if a.connect() == nil {
				names = list(ctx, a.client)
				a.client.Close()
			}
			listed <- names
		}()
		var names []string
		select {
		case names = <-listed:
		case <-ctx.Done():
		}
		names = slices.DeleteFunc(names, func(name string) bool {
			return len(name) > maxCandidateBytes || !harmless.MatchString(name) || slices.Contains(args, name)
		})
		slices.Sort(names)
		return matching(slices.Compact(names), typed), cobra.ShellCompDirectiveNoFileComp
	}
}

// addCompletions goes by the names of arguments and flags, so that a new command completes as the others do.
func (a *app) addCompletions(cmd *cobra.Command) {
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if _, offered := cmd.GetFlagCompletionFunc(flag.Name); !offered && flag.Value.Type() != "bool" {
			_ = cmd.RegisterFlagCompletionFunc(flag.Name, a.flagCompleter(cmd, flag)) // The flag exists, and has none yet.
		}
	})
	if cmd.ValidArgsFunction != nil {
		return
	}
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		names, complete := argumentNames(cmd), cobra.CompletionFunc(nil)
		if last := len(names) - 1; len(args) <= last || last >= 0 && strings.HasSuffix(names[last], "...") {
			complete = a.argumentCompleter(cmd, names[min(len(args), last)])
		}
		if complete == nil {
			complete = cobra.NoFileCompletions
		}
		return complete(cmd, args, typed)
	}
}

var flagInUsage = regexp.MustCompile(`\(.*\)|\[flags\]|\[?-- .*| --?\w[\w-]* \S+|[\[\]]`)

// argumentNames reads them from the command's usage line.
func argumentNames(cmd *cobra.Command) []string {
	return strings.Fields(flagInUsage.ReplaceAllString(cmd.Use, ""))[1:]
}

func (a *app) flagCompleter(cmd *cobra.Command, flag *pflag.Flag) cobra.CompletionFunc {
	switch flag.Name {
	case "pool":
		if cmd.Flag("file") != nil && placeholder(cmd.Flag("file")) == "FILE" { // It is one of that file's.
			return cobra.NoFileCompletions
		}
		return a.completeNames(listPools)
	case "tenant", "claimed-by":
		return a.completeNames(listTenants)
	case "tenancy":
		return a.completeNames(listTenancies)
	case "session":
		return a.completeNames(listSessions(fleet.LiveStates, fleet.EndStates))
	case "node":
		return a.completeNames(listNodes)
	case "dest":
		return a.completeNames(listDestinations(strings.Contains(placeholder(flag), "/")))
	case "partition":
		return a.completePartition
	}
	switch placeholder(flag) {
	case "FILE", "PROGRAM", "SOCKET", "LOCAL:GUEST":
		return completeFiles
	case "DIR":
		return completeDirectories
	}
	return cobra.NoFileCompletions
}

// argumentCompleter returns nil for an argument that it does not know.
func (a *app) argumentCompleter(cmd *cobra.Command, name string) cobra.CompletionFunc {
	switch strings.TrimSuffix(name, "...") {
	case "FILE", "TARGET":
		return completeFiles
	case "DIR":
		return completeDirectories
	case "SHELL":
		return completeWords(shells...)
	case "METHOD":
		return completeWords("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT")
	case "URL", "LOCAL:PORT":
		return cobra.NoFileCompletions
	case "TENANT":
		return a.completeNames(listTenants)
	case "TENANT/POOL":
		return a.completeNames(listPools)
	case "TENANT/NAME":
		return a.completeNames(listSecrets)
	case "ID", "NAME":
		if list := listerFor(cmd); list != nil {
			return a.completeNames(list)
		}
	}
	return nil
}

// listerFor says what the ID or NAME of a command is one of.
func listerFor(cmd *cobra.Command) lister {
	switch strings.TrimPrefix(cmd.CommandPath(), "bulkhead ") {
	case "session show", "session explain", "session logs", "session timeline", "evidence list", "evidence fetch", "evidence delete":
		return listSessions(fleet.LiveStates, fleet.EndStates)
	case "session wake":
		return listSessions([]string{api.SessionParked})
	case "session capture":
		return listSessions([]string{api.SessionPaused, api.SessionStopping})
	case "node token revoke":
		return listJoinTokens
	}
	return map[string]lister{
		"session": listSessions(fleet.LiveStates), "identity": listSessions(fleet.LiveStates), "node": listNodes, "gateway": listGateways,
		"server": listServers, "token": listTokens, "approval": listApprovals, "artifact": listArtifacts, "receipt": listReceipts,
	}[cmd.Parent().Name()]
}

// completeScope is for the arguments SCOPE and NAME.
func (a *app) completeScope(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	if len(args) == 0 {
		return completeWords(fleet.ScopeKinds...)(cmd, args, typed)
	}
	list := map[string]lister{
		api.ScopeSession: listSessions(fleet.LiveStates, fleet.EndStates), api.ScopePool: listPools, api.ScopeTenant: listTenants, api.ScopeNode: listNodes,
	}[args[0]]
	if list == nil || len(args) > 1 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return a.completeNames(list)(cmd, nil, typed)
}

// completeLocation offers local files, until what is typed looks like a session's id.
func (a *app) completeLocation(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	if !strings.HasPrefix(typed, "s-") {
		return completeFiles(cmd, args, typed)
	}
	ids, directive := a.completeNames(listSessions(fleet.LiveStates))(cmd, nil, typed)
	for i := range ids {
		ids[i] += ":"
	}
	return ids, directive | cobra.ShellCompDirectiveNoSpace
}

func (a *app) completePartition(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	sensitivity, tenancy, found := strings.Cut(typed, ":")
	if !found {
		return matching(namesOf(fleet.Sensitivities, func(word string) string { return word + ":" }), typed),
			cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveNoSpace
	}
	tenants, directive := a.completeNames(listTenants)(cmd, nil, tenancy)
	tenancies := append(matching([]string{placement.Claimable, placement.Shared}, tenancy), tenants...)
	return namesOf(tenancies, func(name string) string { return sensitivity + ":" + name }), directive
}
