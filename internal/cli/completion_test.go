package cli

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// complete asks as a shell's script does. A line that ends in a space begins a new word.
func (s *shell) complete(line string) (candidates, directive string) {
	s.t.Helper()
	words := strings.Split(line, " ")
	// A loaded machine may miss the second that a fleet has to answer, so callers that expect names try again.
	answer := strings.Fields(s.command(cobra.ShellCompNoDescRequestCmd, words...).exits(0).stdout.String())
	return strings.Join(answer[:len(answer)-1], " "), answer[len(answer)-1]
}

func fleetWithNames(t *testing.T) *fakeFleet {
	f := newFakeFleet(t)
	f.update(func() {
		f.spec = &pb.Fleet{
			Tenants:      []*pb.Tenant{{Name: "acme"}, {Name: "globex"}},
			Pools:        []*pb.Pool{{Tenant: "acme", Name: "web"}, {Tenant: "globex", Name: "batch"}},
			Destinations: []*pb.Destination{{Tenant: "acme", Name: "tickets"}},
		}
		for _, name := range []string{"$(touch owned)", "`touch owned`", "a b", "a\n:0", "a\tb", "a;b", "a*", "a\x1b[2J", "a'", "é", strings.Repeat("a", 300)} {
			f.spec.Tenants = append(f.spec.Tenants, &pb.Tenant{Name: name})
			f.spec.Pools = append(f.spec.Pools, &pb.Pool{Tenant: "acme", Name: "w" + name})
		}
		f.spec.Tenants = append(f.spec.Tenants, &pb.Tenant{Name: "--yes"}, &pb.Tenant{})
	})
	f.setState("s-1", api.SessionRunning)
	f.setState("s-2", api.SessionRunning)
	return f
}

func TestCompletionOffersNamesAndWords(t *testing.T) {
	f := fleetWithNames(t)
	for line, want := range map[string]string{
		"tenant revoke ":                   "acme globex",
		"pool pause ":                      "acme/web globex/batch",
		"pool pause acme/web ":             "",
		"run --pool g":                     "globex/batch",
		"session stop s-1 ":                "s-2",
		"session cp s-1":                   "s-1:",
		"identity jwt s-1 --dest ":         "tickets",
		"identity introspect --dest ":      "acme/tickets",
		"receipt list pool a":              "acme/web",
		"node token --partition internal:": "internal:claimable internal:shared internal:acme internal:globex",
		"session list --state pending,pa":  "pending,parked pending,paused",
		"token create ci --role o":         "operator on-call",
		"help session l":                   "list logs",
	} {
		testkit.Eventually(t, func() error {
			if got, _ := f.complete(line); got != want {
				return fmt.Errorf("%q completes to %q, want %q", line, got, want)
			}
			return nil
		})
	}
	for line, want := range map[string]cobra.ShellCompDirective{
		"apply -f ": cobra.ShellCompDirectiveDefault, "dev --data-dir ": cobra.ShellCompDirectiveFilterDirs, "fleet pause --reason ": cobra.ShellCompDirectiveNoFileComp,
	} {
		_, directive := f.complete(line)
		equal(t, directive, fmt.Sprint(":", int(want)))
	}
}

func TestCompletionGivesUpInSilence(t *testing.T) {
	f := fleetWithNames(t)
	hung := testkit.NewCable(t, f.server.Listener.Addr().String())
	hung.Hang()
	must(t, syscall.Mkfifo(filepath.Join(f.dir, "pipe"), 0o600))
	f.write("wrong", "wrong-token")
	var attempts []*invocation
	for _, flag := range []string{"--addr=https://" + hung.Addr, "--token-file=pipe", "--token-file=wrong", "--cacert=absent"} {
		attempts = append(attempts, f.command(cobra.ShellCompRequestCmd+" pool pause "+flag, "").start())
	}
	for _, attempt := range attempts {
		attempt.exits(0).prints(":4\n")
		equal(t, strings.Contains(attempt.stderr.String(), "bulkhead:"), false)
	}
}

func TestEveryArgumentCompletes(t *testing.T) {
	a := newApp()
	ownCompletion := []string{"bulkhead help", "bulkhead hold list", "bulkhead receipt list"}
	for cmd := range commandsUnder(a.rootCommand()) {
		for _, name := range argumentNames(cmd) {
			if a.argumentCompleter(cmd, name) == nil && !slices.Contains(ownCompletion, cmd.CommandPath()) {
				t.Errorf("argumentCompleter does not know the %s of %s", name, cmd.CommandPath())
			}
		}
	}
}

func TestCompletionInRealShells(t *testing.T) {
	if !testkit.Long() {
		t.Skip("it needs zsh, fish and bash-completion; make test-long runs it")
	}
	for name, start := range map[string][]string{
		"bash": {"--norc", "source /usr/share/bash-completion/bash_completion; source <(bulkhead completion bash)"},
		"zsh":  {"-f", "autoload -U compinit; compinit -u; source <(bulkhead completion zsh)"},
		"fish": {"--no-config", "bulkhead completion fish | source"},
	} {
		t.Run(name, func(t *testing.T) {
			f := fleetWithNames(t)
			self, err := os.Executable()
			must(t, err)
			must(t, os.Symlink(self, filepath.Join(f.dir, "bulkhead")))
			shell := exec.CommandContext(t.Context(), testkit.NeedCommand(t, name), start[0])
			shell.Dir, shell.Env = f.dir, slices.Concat(f.env, []string{"TERM=xterm", "PATH=" + f.dir + ":/usr/bin:/bin"})
			keyboard, err := pty.StartWithSize(shell, &pty.Winsize{Rows: 24, Cols: 200})
			must(t, err)
			t.Cleanup(func() { _, _ = shell.Wait(), keyboard.Close() })
			var screen transcript
			go io.Copy(&screen, keyboard) //nolint:errcheck // it ends with the shell

			fmt.Fprint(keyboard, start[1]+"; echo 'loa'ded\r")
			screen.await(t, "loaded")
			fmt.Fprint(keyboard, "bulkhead poo\tpau\t--reas\tx acme/w\t\r")
			request := awaitRequest[*pb.StopRequest](f)
			equal(t, request.Scope.Name+" "+request.Reason, "acme/web x")
			if _, err := os.Stat(filepath.Join(f.dir, "owned")); err == nil {
				t.Error("the shell ran a name")
			}
		})
	}
}
