package cli

import (
	"bufio"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
)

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

// confirm asks only a user who is there to answer.
func (a *app) confirm(action string, yes bool) error {
	if yes || !a.stdinIsTerminal() {
		return nil
	}
	if answer := strings.ToLower(a.ask(action + "? [y/N] ")); answer != "y" && answer != "yes" {
		return errors.New("nothing was changed")
	}
	return nil
}

func addYesFlag(cmd *cobra.Command, yes *bool) {
	cmd.Flags().BoolVarP(yes, "yes", "y", false, "do not ask on a terminal")
}

// addRequiredYesFlag is for a command that refuses to go on unless somebody has confirmed it.
func addRequiredYesFlag(cmd *cobra.Command, yes *bool) {
	cmd.Flags().BoolVarP(yes, "yes", "y", false, "do not ask; needed where there is no terminal to ask on")
}
