package cli

import "github.com/spf13/cobra"

const maxPageSize = 1000

func addLimitFlag(cmd *cobra.Command, limit *uint) {
	cmd.Flags().UintVar(limit, "limit", 0, "list only the first `N` (default all)")
}

// fetchPages collects a list up to limit, or all of it if limit is zero. The token leads to the rest.
func fetchPages[T any](limit uint, fetch func(size uint32, token string) (items []T, next string, err error)) (all []T, token string, err error) {
	for {
		size := uint(maxPageSize)
		if limit > 0 {
			size = min(size, limit-uint(len(all)))
		}
		var items []T
		if items, token, err = fetch(uint32(size), token); err != nil {
			return nil, "", err
		}
		all = append(all, items...)
		if token == "" || limit > 0 && uint(len(all)) >= limit {
			return all, token, nil
		}
	}
}
