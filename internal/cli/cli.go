// Package cli is the bulkhead command. Results go to stdout, as text or with --json as the API's
// messages; everything else that it has to say goes to stderr.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/dev"
)

// Main runs one command line, given without the program's name, and returns its exit code.
func Main(args []string) int {
	return newApp().main(context.Background(), args)
}

// app is what all commands share: the process's surroundings and the global flags.
type app struct {
	stdin  *os.File
	stdout io.Writer
	stderr io.Writer
	getenv func(string) string
	devDir string
	// explainEvery is how long a wait goes unexplained, and how often its reason is checked.
	explainEvery time.Duration

	json      bool
	addr      string
	tokenFile string
	caFile    string

	// client is set for the commands that are wrapped in online.
	client *api.Client
	// terminal is set while a process in a guest is given the user's terminal.
	terminal *terminal
	// startAwaitsApproval is set while an exec is known not to have begun.
	startAwaitsApproval atomic.Bool
	explainingWake      sync.Mutex
	progress            progressLine
}

func newApp() *app {
	return &app{
		stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr,
		getenv: os.Getenv, devDir: dev.DefaultDir, explainEvery: time.Second,
	}
}

func (a *app) main(ctx context.Context, args []string) int {
	root := a.rootCommand()
	root.SetArgs(append([]string{}, args...)) // Cobra takes nil to mean os.Args.
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	_, misused := errors.AsType[usageError](err)
	if misused {
		err = fmt.Errorf("%w; see `%s --help`", err, cmd.CommandPath())
	}
	a.report(err)
	switch {
	case cmd.Annotations[passesExitCode] != "":
		return exitOwnFailure
	case misused:
		return exitUsage
	default:
		return exitFailure
	}
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "bulkhead",
		Short: "Run agent sessions in VMs, keep strangers apart, and stop any of them in a stated time",
		Example: `  sudo bulkhead dev
  bulkhead status
  bulkhead run --pool demo/default -- echo hello
  bulkhead pool pause demo/default --reason "looking into it"`,
		Annotations:       map[string]string{onlyGroups: "true"},
		PersistentPreRunE: refuseEmptyScopes,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		Version:           versionLine(),
		SilenceErrors:     true,
		SilenceUsage:      true,
	}
	root.SetIn(a.stdin)
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	root.SetHelpFunc(a.printHelp)
	root.SetVersionTemplate("{{.Version}}\n")
	root.Flags().Bool("version", false, "print the version of this program")

	flags := root.PersistentFlags()
	flags.BoolVar(&a.json, "json", false, "print JSON, in the shape of the API")
	flags.StringVar(&a.addr, "addr", "", "the servers' `URLs`, separated by commas (default: $BULKHEAD_ADDR, else the dev fleet)")
	flags.StringVar(&a.tokenFile, "token-file", "", "`file` that holds the API token (default: the token in $BULKHEAD_TOKEN)")
	flags.StringVar(&a.caFile, "cacert", "", "`file` that holds the fleet's CA certificate (default: $BULKHEAD_CACERT)")

	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title})
		for _, cmd := range commands {
			cmd.GroupID = title
		}
		root.AddCommand(commands...)
	}
	group("Start here", a.devCommand(), a.statusCommand(), a.runCommand(), a.sessionCommand())
	group("Declare and stop", a.validateCommand(), a.applyCommand(), a.policyCommand(), a.poolCommand(), a.tenantCommand(), a.fleetCommand())
	group("Look into things", a.holdCommand(), a.receiptCommand(), a.approvalCommand(), a.artifactCommand(), a.evidenceCommand(),
		a.auditCommand(), a.usageCommand(), a.exceptionsCommand(), a.drillCommand())
	group("Give access", a.tokenCommand(), a.secretCommand(), a.identityCommand())
	group("Run hosts", a.serverCommand(), a.nodeCommand(), a.gatewayCommand(), a.doctorCommand())
	help := a.helpCommand()
	root.SetHelpCommand(help)
	group("This program", a.versionCommand(), a.completionCommand(), help)

	for cmd := range commandsUnder(root) {
		refuseUnknownCommands(cmd)
		a.addCompletions(cmd)
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			if flag.Value.Type() == "duration" {
				flag.Value = withDays{flag.Value}
			}
		})
	}
	return root
}

// commandsUnder yields a command, and then all below it.
func commandsUnder(top *cobra.Command) iter.Seq[*cobra.Command] {
	return func(yield func(*cobra.Command) bool) {
		if !yield(top) {
			return
		}
		for _, child := range visibleCommands(top) {
			for cmd := range commandsUnder(child) {
				if !yield(cmd) {
					return
				}
			}
		}
	}
}

// onlyGroups annotates the commands that do nothing but hold others.
const onlyGroups = "bulkhead/only-groups"

// noun returns a command that only groups verbs, with the first line of each verb's example.
func noun(name, short string, verbs ...*cobra.Command) *cobra.Command {
	var examples []string
	for _, verb := range verbs {
		first, _, _ := strings.Cut(verb.Example, "\n")
		examples = append(examples, first)
	}
	cmd := &cobra.Command{Use: name, Short: short, Example: strings.Join(examples, "\n"), Annotations: map[string]string{onlyGroups: "true"}}
	cmd.AddCommand(verbs...)
	return cmd
}

// refuseUnknownCommands makes "pool puase" an error. Left alone, cobra prints help and succeeds.
func refuseUnknownCommands(cmd *cobra.Command) {
	if cmd.Runnable() {
		return
	}
	cmd.SuggestionsMinimumDistance = 2
	cmd.Args = cobra.ArbitraryArgs
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return cmd.Help()
		}
		return unknownCommand(cmd, args[0])
	}
	// Verbs inherit this. After a misspelt verb, the verb is the mistake to report and not its flags.
	cmd.SetFlagErrorFunc(func(failed *cobra.Command, err error) error {
		if args := failed.Flags().Args(); failed == cmd && len(args) > 0 {
			return unknownCommand(cmd, args[0])
		}
		return usageError{err}
	})
}

func unknownCommand(parent *cobra.Command, name string) error {
	if similar := parent.SuggestionsFor(name); len(similar) > 0 {
		return usagef("unknown command %q (did you mean %s?)", name, strings.Join(similar, " or "))
	}
	return usagef("unknown command %q", name)
}
