package cli

import "github.com/spf13/cobra"

func addDaemonCommands(root, node *cobra.Command) {}
