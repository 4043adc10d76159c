package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) exceptionsCommand() *cobra.Command {
	var check bool
	request := &pb.ListExceptionsRequest{}
	cmd := &cobra.Command{
		Use:     "exceptions",
		Short:   "List every weakened default, with its owner, purpose and expiry",
		Example: "  bulkhead exceptions\n  bulkhead exceptions --tenant acme --check",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			list, err := a.client.Exceptions.ListExceptions(ctx, request)
			if err != nil {
				return err
			}
			if err := a.print(list, func(p *page) { renderExceptions(p, list.Exceptions) }); err != nil {
				return err
			}
			if expired, incomplete := countFaults(list.Exceptions); check && expired+incomplete > 0 {
				return fmt.Errorf("%s; remove those, or give each an owner, a purpose and a later expiry", summarizeExceptions(list.Exceptions))
			}
			return nil
		}),
	}
	cmd.Flags().StringVar(&request.Tenant, "tenant", "", "only those of this tenant's destinations and pools")
	cmd.Flags().BoolVar(&check, "check", false, "exit 1 if any has expired, or lacks an owner, a purpose or an expiry")
	return cmd
}

func countFaults(exceptions []*pb.Exception) (expired, incomplete int) {
	for _, e := range exceptions {
		if e.Expired {
			expired++
		}
		if len(e.Missing) > 0 {
			incomplete++
		}
	}
	return expired, incomplete
}

func summarizeExceptions(exceptions []*pb.Exception) string {
	expired, incomplete := countFaults(exceptions)
	return fmt.Sprintf("%s: %d expired, and %d with no owner, purpose or expiry", plural(len(exceptions), "exception"), expired, incomplete)
}

func renderExceptions(p *page, exceptions []*pb.Exception) {
	if len(exceptions) == 0 {
		p.linef("No default is weakened")
		return
	}
	subject := func(e *pb.Exception) string { return strings.TrimSpace(e.Object + " " + e.Name) }
	p.row("EXCEPTION", "ON", "OWNER", "EXPIRES", "PURPOSE", "DETAIL")
	for _, e := range exceptions {
		p.row(e.Kind, subject(e), cmp.Or(e.Owner, "NONE"), formatExceptionExpiry(e), cmp.Or(e.Purpose, "NONE"), e.Detail)
	}
	p.gap()
	p.linef("%s", summarizeExceptions(exceptions))
	said := ""
	for _, e := range exceptions {
		if e.Expired && subject(e) != said {
			said = subject(e)
			p.linef("Expired on %s: %s", said, e.OnExpiry)
		}
	}
}

func formatExceptionExpiry(e *pb.Exception) string {
	switch {
	case e.Expired:
		return "EXPIRED " + formatTime(e.Expires)
	case e.Expires != nil:
		return formatTime(e.Expires)
	case slices.Contains(e.Missing, "expiry"):
		return "NEVER"
	}
	return "" // It is of a kind that cannot expire.
}
