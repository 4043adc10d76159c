package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

// maxCredentialBytes limits a token, a certificate chain and a trust bundle.
const maxCredentialBytes = 1 << 20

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

// pairs is a repeatable KEY=VALUE flag. Unlike pflag's maps it leaves commas and quotes in a value alone.
type pairs map[string]string

func (p *pairs) Set(text string) error {
	key, value, found := strings.Cut(text, "=")
	if !found || key == "" {
		return errors.New("write it as KEY=VALUE")
	}
	if !utf8.ValidString(text) {
		return errors.New("it is not UTF-8")
	}
	if earlier, repeated := (*p)[key]; repeated && earlier != value {
		return fmt.Errorf("%s was already given another value", key)
	}
	if *p == nil {
		*p = pairs{}
	}
	(*p)[key] = value
	return nil
}

func (*pairs) String() string { return "" }

func (*pairs) Type() string { return "KEY=VALUE" }

// size is a flag that counts MiB, and is written as in a fleet file.
type size uint32

func (s *size) Set(text string) error {
	mib, err := fleet.ParseSize(text)
	if err != nil {
		return err
	}
	if mib < 1 || int64(mib) > math.MaxUint32 {
		return errors.New("it is out of range")
	}
	*s = size(mib)
	return nil
}

func (s *size) String() string {
	if *s == 0 {
		return ""
	}
	return formatMiB(uint32(*s))
}

func (*size) Type() string { return "size" }

func readFile(path string, maxBytes int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return readAll(file, maxBytes)
}

func readAll(file *os.File, maxBytes int) ([]byte, error) {
	content, err := io.ReadAll(io.LimitReader(file, int64(maxBytes)+1))
	if len(content) > maxBytes {
		return nil, fmt.Errorf("%s is larger than %d bytes", file.Name(), maxBytes)
	}
	return content, err
}

func (a *app) stdinIsTerminal() bool { return term.IsTerminal(int(a.stdin.Fd())) }

// stdinIsRedirected reports whether stdin is a pipe, a socket or a file, and not a terminal or /dev/null.
func (a *app) stdinIsRedirected() bool {
	info, err := a.stdin.Stat()
	return err == nil && (info.Mode().IsRegular() || info.Mode()&(os.ModeNamedPipe|os.ModeSocket) != 0)
}

// ask returns the line that the user types, or "" if they end the input instead.
func (a *app) ask(prompt string) string {
	fmt.Fprint(a.stderr, prompt)
	answer, err := bufio.NewReader(a.stdin).ReadString('\n')
	if err != nil {
		fmt.Fprintln(a.stderr)
		return ""
	}
	return strings.TrimSpace(answer)
}

// confirmDelete asks only a user who is there to answer.
func (a *app) confirmDelete(what string, yes bool) error {
	if yes || !a.stdinIsTerminal() {
		return nil
	}
	if answer := strings.ToLower(a.ask("Delete " + what + "? [y/N] ")); answer != "y" && answer != "yes" {
		return errors.New("nothing was deleted")
	}
	return nil
}
