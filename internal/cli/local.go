package cli

import "github.com/spf13/cobra"

func (a *app) nodeLocalCommand() *cobra.Command {
	return &cobra.Command{Use: "local", Short: "PLACEHOLDER"}
}
