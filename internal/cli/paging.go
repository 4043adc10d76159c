package cli

import (
	"context"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

const maxPageSize = 1000

func addLimitFlag(cmd *cobra.Command, limit *uint) {
	cmd.Flags().UintVar(limit, "limit", 0, "list only the first `N` (default: all)")
}

// pagedList is the answer of a call whose request has page_size and page_token. Its first field is the list.
type pagedList interface {
	proto.Message
	GetNextPageToken() string
}

// fetchPages joins a list's pages up to limit, or all of them if limit is zero. The result's token leads to the rest.
func fetchPages[Q proto.Message, L pagedList](ctx context.Context, call func(context.Context, Q) (L, error), request Q, limit uint) (all L, err error) {
	asked := proto.Clone(request).ProtoReflect()
	fields := asked.Descriptor().Fields()
	for have, first := 0, true; ; first = false {
		asked.Set(fields.ByName("page_size"), protoreflect.ValueOfUint32(nextPageSize(limit, have)))
		page, err := call(ctx, asked.Interface().(Q))
		if err != nil {
			return page, err
		}
		if first {
			all = page
		} else {
			all.ProtoReflect().Clear(all.ProtoReflect().Descriptor().Fields().ByName("next_page_token"))
			proto.Merge(all, page)
		}
		have = all.ProtoReflect().Get(all.ProtoReflect().Descriptor().Fields().Get(0)).List().Len()
		if all.GetNextPageToken() == "" || nextPageSize(limit, have) == 0 {
			return all, nil
		}
		asked.Set(fields.ByName("page_token"), protoreflect.ValueOfString(all.GetNextPageToken()))
	}
}

// nextPageSize is zero once the limit has been reached.
func nextPageSize(limit uint, have int) uint32 {
	if limit == 0 {
		return maxPageSize
	}
	return uint32(min(limit-min(limit, uint(have)), maxPageSize))
}
