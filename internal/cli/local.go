package cli

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/nodeagent"
)

var wholeHost = fleet.Scope{Kind: api.ScopeNode}

func (a *app) nodeLocalCommand() *cobra.Command {
	return noun("local", "Stop sessions on this host, as root, without the servers", a.localPauseCommand(), a.localResumeCommand(), a.localListCommand())
}

// scopedLocally gives a command the node's directory, and the scope that its flags name.
func scopedLocally(cmd *cobra.Command, run func(dir string, scope fleet.Scope) error) *cobra.Command {
	var dir string
	flags := cmd.Flags()
	flags.String(api.ScopeTenant, "", "only the sessions of this `tenant`")
	flags.String(api.ScopePool, "", "only the sessions of this `TENANT/POOL`")
	flags.String(api.ScopeSession, "", "only the session with this `id`")
	cmd.Args = takes()
	cmd.RunE = func(*cobra.Command, []string) error {
		scope := wholeHost
		for _, kind := range []string{api.ScopeTenant, api.ScopePool, api.ScopeSession} {
			if !flags.Changed(kind) {
				continue
			}
			if scope != wholeHost {
				return usagef("cannot use --%s with --%s: a hold has one scope", scope.Kind, kind)
			}
			scope = fleet.Scope{Kind: kind, Name: flags.Lookup(kind).Value.String()}
		}
		return run(dir, scope)
	}
	return nodeDirFlag(cmd, &dir)
}

func (a *app) localPauseCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pause",
		Short: "Freeze this host's sessions until `node local resume`",
		Long: "Freeze this host's sessions, or those of one tenant, pool or session, until `node local resume`.\n" +
			"It needs neither the servers nor the node agent, and exits 0 only once it has seen the VMs frozen.\n" +
			`With --json it prints {"hold", "durable", "frozen": [{"vm", "session", "pool", "parked"}]}.` + "\nA warm or booting VM has no session.",
		Example: `  bulkhead node local pause --pool acme/support --reason "incident 42"`,
	}
	reason := cmd.Flags().String("reason", "", "why, for the record")
	return scopedLocally(cmd, func(dir string, scope fleet.Scope) error {
		pause, err := nodeagent.PauseLocally(cmd.Context(), dir, scope.Proto(), cmp.Or(a.getenv("SUDO_USER"), "root"), *reason)
		if err != nil {
			return err
		}
		if pause.KilledAgent != 0 {
			a.notef("the node agent, process %d, was stuck in the middle of a thaw and has been killed; start it again", pause.KilledAgent)
		}
		if !pause.Durable {
			a.notef("the hold is in force, but a reboot would lose it: %v; make room, and run this again", pause.DiskError)
		}
		result := map[string]any{"hold": messageJSON{pause.Hold}, "durable": pause.Durable, "frozen": append([]nodeagent.FrozenVM{}, pause.Frozen...)}
		return a.print(result, func(p *page) {
			p.linef("Paused %s, as hold %s.", formatLocalScope(scope), pause.Hold.GetId())
			if len(pause.Frozen) == 0 {
				p.linef("It covers no VM on this host now.")
				return
			}
			p.gap()
			p.row("FROZEN", "POOL", "VM")
			for _, frozen := range pause.Frozen {
				name := cmp.Or(frozen.Session, "(warm or booting)")
				if frozen.Parked {
					name += " (parked)"
				}
				p.row(name, frozen.Pool, frozen.VM)
			}
		})
	})
}

func (a *app) localResumeCommand() *cobra.Command {
	return scopedLocally(&cobra.Command{
		Use:   "resume",
		Short: "Lift the local holds on one scope",
		Long: "Lift the local holds on exactly one scope: the whole host, or one tenant, pool or session.\n" +
			"It thaws nothing. The node agent does, once it has a lease and no other hold is left.\n" +
			`With --json it prints {"lifted", "remaining"}, each a list of {"hold", "durable"}.`,
		Example: "  bulkhead node local resume --pool acme/support",
	}, func(dir string, scope fleet.Scope) error {
		lifted, remaining, err := nodeagent.ResumeLocally(dir, scope.Proto())
		if err != nil {
			return err
		}
		return a.print(map[string]any{"lifted": localHoldsJSON(lifted), "remaining": localHoldsJSON(remaining)}, func(p *page) {
			if len(lifted) == 0 {
				p.linef("No local hold is on exactly %s.", formatLocalScope(scope))
			} else {
				p.linef("Lifted %s on %s. The node agent thaws what nothing else holds, once it has a lease.", plural(len(lifted), "local hold"), formatLocalScope(scope))
			}
			if len(remaining) > 0 {
				p.gap()
				p.linef("Still in force:")
				renderLocalHolds(p, remaining)
			}
		})
	})
}

func (a *app) localListCommand() *cobra.Command {
	var dir string
	return nodeDirFlag(&cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List this host's local holds, oldest first",
		Long: `List this host's local holds, oldest first.
With --json it prints {"holds": [{"hold", "durable"}]}.`,
		Example: "  bulkhead node local list",
		Args:    takes(),
		RunE: func(*cobra.Command, []string) error {
			holds, err := nodeagent.LocalHolds(dir)
			if err != nil {
				return err
			}
			return a.print(map[string]any{"holds": localHoldsJSON(holds)}, func(p *page) { renderLocalHolds(p, holds) })
		},
	}, &dir)
}

func localHoldsJSON(holds []nodeagent.LocalHold) []any {
	list := make([]any, len(holds))
	for i, hold := range holds {
		list[i] = map[string]any{"hold": messageJSON{hold.Hold}, "durable": hold.Durable}
	}
	return list
}

func renderLocalHolds(p *page, holds []nodeagent.LocalHold) {
	p.row("HOLD", "SCOPE", "BY", "SINCE", "KEPT", "REASON")
	for _, local := range holds {
		hold, kept := local.Hold, "on disk"
		if !local.Durable {
			kept = "until a reboot"
		}
		p.row(hold.Id, formatLocalScope(fleet.ScopeOf(hold.Scope)), hold.Who, formatTime(hold.CreatedAt), kept, hold.Reason)
	}
}

func formatLocalScope(scope fleet.Scope) string {
	if scope == wholeHost {
		return "the whole host"
	}
	return scope.String()
}
