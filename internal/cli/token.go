package cli

import "github.com/spf13/cobra"

func (a *app) tokenCommand() *cobra.Command {
	return &cobra.Command{Use: "token", Short: "PLACEHOLDER"}
}
