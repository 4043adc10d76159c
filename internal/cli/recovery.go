package cli

import "github.com/spf13/cobra"

func (a *app) backupCommand() *cobra.Command {
	return &cobra.Command{Use: "backup", Short: "PLACEHOLDER"}
}

func (a *app) restoreCommand() *cobra.Command {
	return &cobra.Command{Use: "restore", Short: "PLACEHOLDER"}
}

func (a *app) recoverCommand() *cobra.Command {
	return &cobra.Command{Use: "recover", Short: "PLACEHOLDER"}
}

func (a *app) nodeConfirmCommand() *cobra.Command {
	return &cobra.Command{Use: "confirm", Short: "PLACEHOLDER"}
}
