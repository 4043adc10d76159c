package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/spf13/cobra"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

const maxCursorBytes = 1 << 10

// usageQuery is the flags of `bulkhead usage`.
type usageQuery struct {
	request    *pb.ListUsageRequest
	cursorFile string
	limit      uint
	live, csv  bool
}

func (a *app) usageCommand() *cobra.Command {
	q := usageQuery{request: &pb.ListUsageRequest{Filter: &pb.UsageFilter{}}}
	cmd := &cobra.Command{
		Use:   "usage",
		Short: "List what sessions have used, for billing",
		Long: `List what sessions have used, for billing.

A session gets one final record when it ends, and a traffic record for any bytes that are reported
later. Records never change, and a cursor reads each once. --live shows the sessions that have yet to end.`,
		Example: `  bulkhead usage --tenant acme --since 24h
  bulkhead usage --csv --cursor-file billing.cursor > usage.csv
  bulkhead usage --live --json`,
		Args: takes(),
		PreRunE: func(*cobra.Command, []string) error {
			return q.check(a.json)
		},
		RunE: a.online(func(ctx context.Context, _ []string) error {
			if q.live {
				return a.listLiveUsage(ctx, q)
			}
			return a.listUsage(ctx, q)
		}),
	}
	flags, filter := cmd.Flags(), q.request.Filter
	flags.StringVar(&filter.Tenant, "tenant", "", "only this tenant's sessions")
	flags.StringVar(&filter.Pool, "pool", "", "only sessions of this `TENANT/POOL`")
	flags.StringVar(&filter.Session, "session", "", "only the session with this `ID`")
	flags.Var((*pairs)(&filter.Labels), "label", "only sessions with this label (repeatable)")
	flags.Var(moment{&q.request.Since}, "since", "only records written from this time on, or from so long ago")
	flags.Var(moment{&q.request.Until}, "until", "only records written before this time, or before so long ago")
	flags.StringVar(&q.request.Cursor, "cursor", "", "go on after the reading that ended with this `cursor`")
	flags.StringVar(&q.cursorFile, "cursor-file", "", "take the cursor from this `file` if it exists, and put the next one there once all is printed")
	flags.BoolVar(&q.request.SkipGap, "skip-gap", false, "go on though the cursor has missed records, which is otherwise an error")
	flags.BoolVar(&q.live, "live", false, "show what the sessions that have yet to end have used so far")
	flags.BoolVar(&q.csv, "csv", false, "print CSV")
	addLimitFlag(cmd, &q.limit)
	return cmd
}

func (q usageQuery) check(json bool) error {
	switch r := q.request; {
	case q.csv && json:
		return usagef("choose one of --csv and --json")
	case r.Cursor != "" && q.cursorFile != "":
		return usagef("choose one of --cursor and --cursor-file")
	case q.live && (r.Cursor != "" || q.cursorFile != "" || r.SkipGap || r.Since != nil || r.Until != nil):
		return usagef("--live shows the present, so it takes no cursor, --skip-gap, --since or --until")
	}
	return nil
}

func (a *app) listLiveUsage(ctx context.Context, q usageQuery) error {
	list, err := fetchPages(ctx, a.client.Usage.ListLiveUsage, &pb.ListLiveUsageRequest{Filter: q.request.Filter}, q.limit)
	if err != nil {
		return err
	}
	return a.printUsage(q, list, list.Records)
}

// listUsage prints nothing unless it has everything, and moves the cursor's file only once it has printed.
func (a *app) listUsage(ctx context.Context, q usageQuery) (err error) {
	if q.cursorFile != "" {
		if q.request.Cursor, err = readCursor(q.cursorFile); err != nil {
			return err
		}
	}
	list := &pb.ListUsageResponse{More: true}
	for list.More && nextPageSize(q.limit, len(list.Records)) > 0 {
		q.request.PageSize = nextPageSize(q.limit, len(list.Records))
		page, err := a.client.Usage.ListUsage(ctx, q.request)
		if err != nil {
			return err
		}
		list.Records, list.IncompleteUntil = append(list.Records, page.Records...), cmp.Or(page.IncompleteUntil, list.IncompleteUntil)
		list.Cursor, list.More, q.request.Cursor = page.Cursor, page.More, page.Cursor
	}
	if err := a.printUsage(q, list, list.Records); err != nil {
		return err
	}
	if list.IncompleteUntil != nil {
		a.notef("some records up to %s are no longer kept, so usage until then may be incomplete", formatTime(list.IncompleteUntil))
	}
	if q.cursorFile == "" {
		if !a.json {
			a.notef("go on from here with --cursor %s", list.Cursor)
		}
	} else if err := durable.WriteFile(q.cursorFile, []byte(list.Cursor+"\n"), 0o644); err != nil {
		return fmt.Errorf("cannot save the cursor, so the next reading repeats these records: %w", err)
	}
	return nil
}

// readCursor refuses an empty file: to start again from the first record could bill everything twice.
func readCursor(path string) (string, error) {
	content, err := readFile(path, maxCursorBytes)
	cursor := strings.TrimSpace(string(content))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return "", nil
	case err != nil:
		return "", fmt.Errorf("cannot read the cursor: %w", err)
	case cursor == "":
		return "", fmt.Errorf("%s holds no cursor; remove it to read from the oldest record", path)
	}
	return cursor, nil
}

func (a *app) printUsage(q usageQuery, response any, records []*pb.UsageRecord) error {
	if q.csv {
		return writeUsageCSV(a.stdout, records)
	}
	return a.print(response, func(p *page) {
		p.row("TIME", "SESSION", "POOL", "KIND", "CORE-S", "MIB-S", "HELD-S", "PARKED-S", "SENT", "RECEIVED", "LABELS")
		for _, r := range records {
			sent, received := totalBytes(r)
			p.row(formatTime(r.EndTime), r.Session, r.Pool, r.Kind, fixedPoint(r.CoreUs/1000, 3), fixedPoint(r.MemoryMibMs, 3),
				fixedPoint(r.HeldMs, 3), fixedPoint(r.ParkedMs, 3), sent, received, formatPairs(r.Labels))
		}
	})
}

func totalBytes(record *pb.UsageRecord) (sent, received uint64) {
	for _, used := range record.GetDestinations() {
		sent, received = sent+used.GetBytesSent(), received+used.GetBytesReceived()
	}
	return sent, received
}

// fixedPoint writes a count of thousandths or millionths as a decimal, with no rounding.
func fixedPoint(count uint64, places int) string {
	digits := fmt.Sprintf("%0*d", places+1, count)
	return digits[:len(digits)-places] + "." + digits[len(digits)-places:]
}
