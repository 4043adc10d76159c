package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// maxBackupBytes bounds what is held in memory until it has been verified.
const maxBackupBytes = 1 << 30

func (a *app) backupCommand() *cobra.Command {
	var overwrite bool
	cmd := &cobra.Command{
		Use:   "backup FILE",
		Short: "Copy the fleet's state to a file",
		Long: `Copy the fleet's state to a file, with every write that was acknowledged before now.
The keyring is not in it, and a restore needs both: keep a copy of a server's keyring.json, elsewhere.`,
		Example: "  bulkhead server backup fleet.backup",
		Args:    takes("FILE"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			content, err := a.fetchBackup(ctx)
			if err != nil {
				return err
			}
			summary, err := scheduler.InspectBackup(content)
			if err != nil {
				return fmt.Errorf("cannot use the backup that the server sent: %w", err)
			}
			write := durable.CreateFile
			if overwrite {
				write = durable.WriteFile
			}
			if err := write(args[0], content, 0o600); errors.Is(err, fs.ErrExist) {
				return fmt.Errorf("%w; choose another name, or add --overwrite", err)
			} else if err != nil {
				return err
			}
			a.notef("%s is written and verified; the keyring is not in it, so keep a copy of a server's keyring.json too", args[0])
			return a.printSummary(summary)
		}),
	}
	cmd.Flags().BoolVar(&overwrite, "overwrite", false, "replace FILE if it exists, once the new backup is verified")
	return cmd
}

func (a *app) fetchBackup(ctx context.Context) ([]byte, error) {
	stream, err := a.client.Recovery.Backup(ctx, &pb.BackupRequest{})
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	var content bytes.Buffer
	for stream.Receive() {
		if content.Write(stream.Msg().GetData()); content.Len() > maxBackupBytes {
			return nil, fmt.Errorf("the backup is larger than the limit of %d GiB", maxBackupBytes>>30)
		}
	}
	return content.Bytes(), stream.Err()
}

func (a *app) restoreCommand() *cobra.Command {
	var (
		recovery scheduler.Recovery
		keyring  string
	)
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Make the first server of a fleet from a backup, in an empty directory; offline",
		Long: `Make the first server of a fleet from a backup, in an empty directory.
Writes after the backup are lost, so the fleet comes up with every pool held, and with its tokens and
claimable nodes and gateways suspended. No server of the old fleet may run again.`,
		Example: "  bulkhead server restore fleet.backup --keyring keyring.json",
		Args:    takes("FILE"),
		PreRunE: requires("keyring", "data-dir"),
		RunE: func(_ *cobra.Command, args []string) error {
			content, err := readFile(args[0], maxBackupBytes)
			if err != nil {
				return fmt.Errorf("cannot read the backup: %w", err)
			}
			summary, err := recovery.Restore(content, keyring)
			if err != nil {
				return err
			}
			return a.printRecovery(recovery, summary)
		},
	}
	cmd.Flags().StringVar(&keyring, "keyring", "", "a copy of the keyring.json of any of the fleet's servers, as a `file` of mode 0600")
	recoveryFlags(cmd, &recovery, "the host's")
	return cmd
}

func (a *app) recoverCommand() *cobra.Command {
	var (
		recovery scheduler.Recovery
		yes      bool
	)
	cmd := &cobra.Command{
		Use:   "recover",
		Short: "Make a stopped server the fleet's only one, after a quorum is lost for good; offline",
		Long: `Make a stopped server the fleet's only one, after a quorum is lost for good.
It may lack the last writes, so the fleet comes up with every pool held, and with its tokens and claimable
nodes and gateways suspended. No other server of the old fleet may run again. If several survive, compare them with
--dry-run, and choose the highest epoch, then term, then index.`,
		Example: "  bulkhead server recover --dry-run",
		Args:    takes(),
		PreRunE: requires("data-dir"),
		RunE: func(*cobra.Command, []string) error {
			if !yes && !recovery.DryRun {
				if err := a.confirmRecover(); err != nil {
					return err
				}
			}
			summary, err := recovery.Recover()
			if err != nil {
				return err
			}
			return a.printRecovery(recovery, summary)
		},
	}
	addRequiredYesFlag(cmd, &yes)
	recoveryFlags(cmd, &recovery, "the one that it had")
	return cmd
}

func recoveryFlags(cmd *cobra.Command, recovery *scheduler.Recovery, defaultName string) {
	cmd.Flags().StringVar(&recovery.DataDir, "data-dir", defaultServerDir, "the server's `directory`")
	cmd.Flags().StringVar(&recovery.Name, "name", "", "the server's `name` (default: "+defaultName+")")
	cmd.Flags().BoolVar(&recovery.DryRun, "dry-run", false, "check everything, say what there is, and change nothing")
}

func (a *app) confirmRecover() error {
	if !a.stdinIsTerminal() {
		return errors.New("cannot recover without confirmation, since it holds every pool and leaves the other servers behind; add --yes, or look first with --dry-run")
	}
	if a.ask("This holds every pool, suspends every token and leaves the other servers behind.\nType \"recover\" to go on: ") != "recover" {
		return errors.New("nothing was changed")
	}
	return nil
}

func (a *app) printRecovery(recovery scheduler.Recovery, summary scheduler.Summary) error {
	if err := a.printSummary(summary); err != nil {
		return err
	}
	if recovery.DryRun {
		a.notef("this was a dry run, and nothing has changed")
		return nil
	}
	a.notef("start this server with `bulkhead server run --data-dir %s --lease %s`, and join the others to it from empty directories", filepath.Clean(recovery.DataDir), summary.Lease)
	a.notef("repeat the stops that may have been lost, and then run `token confirm`, `node confirm` and `pool confirm`")
	return nil
}

func (a *app) printSummary(summary scheduler.Summary) error {
	return a.print(summary, func(p *page) {
		p.field("Trust domain", summary.TrustDomain)
		p.field("Epoch", summary.Epoch)
		if summary.Term != 0 {
			p.field("Term", summary.Term)
		}
		p.field("Index", summary.Index)
		if !summary.AsOf.IsZero() {
			p.field("As of", summary.AsOf.Format(time.RFC3339))
		}
		p.field("Lease", summary.Lease)
		p.field("Pools", summary.Pools)
		p.field("Nodes", summary.Nodes)
		p.field("Sessions", fmt.Sprintf("%d started, and %d not yet, which a recovery marks lost", summary.StartedSessions, summary.UnstartedSessions))
		p.field("New operator token", summary.TokenFile)
		p.field("Old files", summary.OldFiles)
	})
}

func (a *app) rescueCommand() *cobra.Command {
	var dir string
	cmd := &cobra.Command{
		Use:   "rescue",
		Short: "Print a new operator token, by the keys in a server's directory",
		Long: `Print an operator token that lasts a day, when all others are lost or expired.
It proves itself to the running fleet with the keys in a server's directory, and holds nothing.`,
		Example: "  sudo bulkhead server rescue",
		Args:    takes(),
		PreRunE: requires("data-dir"),
		RunE: func(cmd *cobra.Command, _ []string) error {
			addrs := strings.Split(cmp.Or(a.addr, a.getenv("BULKHEAD_ADDR"), "localhost:7420"), ",")
			created, err := scheduler.Rescue(cmd.Context(), dir, addrs)
			if err != nil {
				return err
			}
			a.notef("token %s lasts until %s; make lasting ones with `bulkhead token create`", created.GetToken().GetName(), formatTime(created.GetToken().GetExpiresAt()))
			return a.print(created, func(p *page) { p.linef("%s", created.GetSecret()) })
		},
	}
	cmd.Flags().StringVar(&dir, "data-dir", defaultServerDir, "the server's `directory`")
	return cmd
}
