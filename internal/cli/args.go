package cli

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// takes checks for exactly these arguments. The last may be optional, "[NAME]", or repeated, "NAME...".
func takes(names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		repeated := false
		for i, name := range names {
			if i >= len(args) && !strings.HasPrefix(name, "[") {
				return usagef("missing %s", strings.TrimSuffix(name, "..."))
			}
			repeated = strings.HasSuffix(name, "...")
		}
		if len(args) > len(names) && !repeated {
			return usagef("unexpected argument %q", args[len(names)])
		}
		// An unset shell variable must not widen a filter or a scope.
		if i := slices.Index(args, ""); i >= 0 {
			return usagef("%s is empty", strings.Trim(names[min(i, len(names)-1)], "[.]"))
		}
		return nil
	}
}

// requires is a PreRunE that checks that these flags have values.
func requires(flags ...string) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, _ []string) error {
		for _, name := range flags {
			if cmd.Flag(name).Value.String() == "" {
				return usagef("missing --%s", name)
			}
		}
		return nil
	}
}

// refuseEmptyScopes keeps an unset shell variable from widening a filter, a token, a secret or a hold.
func refuseEmptyScopes(cmd *cobra.Command, _ []string) error {
	for _, name := range []string{api.ScopeTenant, api.ScopePool, api.ScopeSession} {
		if flag := cmd.Flag(name); flag != nil && flag.Changed && (flag.Value.String() == "" || flag.Value.String() == "[]") {
			return usagef("--%s is empty", name)
		}
	}
	return nil
}

// optional returns the argument that takes allowed to be left out, or "".
func optional(args []string) string { return strings.Join(args, "") }

const scopeFilterHelp = "With a SCOPE, which is session, pool, tenant, node or fleet, it lists those on exactly that scope."

// scopeFilter reads the arguments [SCOPE [NAME]].
func scopeFilter(args []string) *pb.Scope {
	if len(args) == 0 {
		return nil
	}
	return &pb.Scope{Kind: args[0], Name: optional(args[1:])}
}
