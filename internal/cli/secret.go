package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) secretCommand() *cobra.Command {
	return noun("secret", "Keep the values that gateways add to requests; no command reads one back",
		a.secretPutCommand(), a.secretListCommand(), a.secretDeleteCommand())
}

func (a *app) secretPutCommand() *cobra.Command {
	var session string
	cmd := &cobra.Command{
		Use:   "put TENANT/NAME",
		Short: "Add or replace a secret, with the value on stdin",
		Long:  "Add or replace a secret, with the value on stdin.\nOne line ending at the end is dropped. On a terminal it asks, and does not show what is typed.",
		Example: `  bulkhead secret put acme/tickets-key < key.txt
  bulkhead secret put acme/tickets-key --session "$SESSION" < key.txt`,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) > 1 { // The usual error would repeat it.
				return usagef("the value goes on stdin, not among the arguments, where others can see it")
			}
			return takes("TENANT/NAME")(cmd, args)
		},
		RunE: a.online(func(ctx context.Context, args []string) error {
			value, err := a.readSecret(ctx)
			if err != nil {
				return fmt.Errorf("cannot read the secret from stdin: %w", err)
			}
			secret, err := a.client.Secrets.PutSecret(ctx, &pb.PutSecretRequest{Name: args[0], Session: session, Value: value})
			if err != nil {
				return err
			}
			return a.print(secret, func(p *page) { p.linef("Stored %s, version %d", formatSecret(secret.Name, session), secret.Version) })
		}),
	}
	cmd.Flags().StringVar(&session, "session", "", "make it this session's own, in place of its tenant's secret of that name")
	return cmd
}

func (a *app) readSecret(ctx context.Context) (string, error) {
	var content []byte
	var err error
	if fd := int(a.stdin.Fd()); term.IsTerminal(fd) {
		content, err = a.askSecret(ctx, fd)
	} else {
		content, err = io.ReadAll(io.LimitReader(a.stdin, int64(api.MaxSecretBytes+len("\r\n")+1)))
	}
	value := strings.TrimSuffix(strings.TrimSuffix(string(content), "\n"), "\r")
	switch {
	case err != nil:
		return "", err
	case len(value) > api.MaxSecretBytes:
		return "", fmt.Errorf("it is over %d bytes, which is more than origins accept in a header", api.MaxSecretBytes)
	case !utf8.ValidString(value) || strings.HasPrefix(value, "\uFEFF"):
		return "", errors.New("it is not plain UTF-8 text; give the token as the origin expects it in a header")
	}
	return value, nil
}

// askSecret turns the terminal's echo back on even if it is interrupted.
func (a *app) askSecret(ctx context.Context, fd int) ([]byte, error) {
	before, err := term.GetState(fd)
	if err != nil {
		return nil, err
	}
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	fmt.Fprint(a.stderr, "Value: ")
	defer fmt.Fprintln(a.stderr)
	var value []byte
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = term.ReadPassword(fd)
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return nil, errors.Join(errors.New("it was interrupted"), term.Restore(fd, before))
	}
}

func formatSecret(name, session string) string {
	if session != "" {
		return "secret " + name + " of session " + session
	}
	return "secret " + name
}

func (a *app) secretListCommand() *cobra.Command {
	var (
		session string
		limit   uint
	)
	cmd := &cobra.Command{
		Use:     "list [TENANT]",
		Aliases: []string{"ls"},
		Short:   "List secrets, without their values",
		Example: "  bulkhead secret list acme",
		Args:    takes("[TENANT]"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			list, err := fetchPages(ctx, a.client.Secrets.ListSecrets, &pb.ListSecretsRequest{Tenant: optional(args), Session: session}, limit)
			if err != nil {
				return err
			}
			return a.print(list, func(p *page) {
				p.row("SECRET", "SESSION", "VERSION", "UPDATED", "BY")
				for _, secret := range list.Secrets {
					p.row(secret.Name, secret.Session, secret.Version, formatTime(secret.UpdatedAt), secret.UpdatedBy)
				}
			})
		}),
	}
	addLimitFlag(cmd, &limit)
	cmd.Flags().StringVar(&session, "session", "", "list this session's own, in place of the tenants'")
	return cmd
}

func (a *app) secretDeleteCommand() *cobra.Command {
	var (
		session string
		yes     bool
	)
	cmd := &cobra.Command{
		Use:     "delete TENANT/NAME",
		Short:   "Delete a secret; requests that need it are then refused",
		Example: "  bulkhead secret delete acme/tickets-key",
		Args:    takes("TENANT/NAME"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if err := a.confirm("Delete "+formatSecret(args[0], session), yes); err != nil {
				return err
			}
			response, err := a.client.Secrets.DeleteSecret(ctx, &pb.DeleteSecretRequest{Name: args[0], Session: session})
			if err != nil {
				return err
			}
			return a.print(response, func(p *page) { p.linef("Deleted %s", formatSecret(args[0], session)) })
		}),
	}
	addYesFlag(cmd, &yes)
	cmd.Flags().StringVar(&session, "session", "", "delete this session's own, so that it has its tenant's again")
	return cmd
}
