package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
)

const (
	exitFailure = 1
	exitUsage   = 2
	// exitOwnFailure replaces both of those where the other codes belong to a command in a guest.
	exitOwnFailure = 125
)

// passesExitCode annotates the commands that exit with the code of a command in a guest.
const passesExitCode = "bulkhead/passes-exit-code"

// exitStatus ends the program with this code and no message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// usageError is a mistake in the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// report prints err as "bulkhead: cause; fix". Each line of a longer error gets the prefix.
func (a *app) report(err error) {
	message := causeOf(err)
	if fix := fixFor(err); fix != "" {
		message += "; " + fix
	}
	for line := range strings.SplitSeq(strings.TrimSpace(message), "\n") {
		a.notef("%s", line)
	}
}

// causeOf is err's text without the code that connect puts before a message.
func causeOf(err error) string {
	if failure, ok := errors.AsType[*connect.Error](err); ok && failure.Message() != "" {
		return strings.Replace(err.Error(), failure.Error(), failure.Message(), 1)
	}
	return err.Error()
}

// fixFor supplies the fixes that a server cannot know, because they are this program's flags and commands.
func fixFor(err error) string {
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		return "set BULKHEAD_CACERT or --cacert to the fleet's CA certificate, and use an address that the server's certificate names"
	}
	if failure, ok := errors.AsType[*net.OpError](err); ok && failure.Op == "dial" {
		return "check BULKHEAD_ADDR or --addr, and that the fleet (or `bulkhead dev`) is running"
	}
	if connect.CodeOf(err) == connect.CodeUnauthenticated {
		return "set BULKHEAD_TOKEN or --token-file to a token of this fleet"
	}
	if holds := api.RefusalOf(err).GetHolds(); len(holds) > 0 {
		return "to lift the hold, run `" + strings.Join(liftCommands(holds), "` and `") + "`"
	}
	return ""
}

func isOutage(err error) bool { return connect.CodeOf(err) == connect.CodeUnavailable }

// causeOr prefers the reason that ctx ended to the error that followed from it.
func causeOr(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
