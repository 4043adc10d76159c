package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/spool"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

const tailPeriod = 250 * time.Millisecond

func (a *app) auditCommand() *cobra.Command {
	return noun("audit", "Follow, search, export and verify the audit trail",
		a.auditTailCommand(), a.auditSearchCommand(), a.auditExportCommand(), a.auditVerifyCommand())
}

func addAuditSpoolFlag(cmd *cobra.Command, bytes *int) {
	*bytes = spool.DefaultBytes
	cmd.Flags().Var((*byteSize)(bytes), "audit-spool-size", "how much of its own audit trail it keeps while the servers have yet to take it")
}

func addAuditFlags(cmd *cobra.Command, config *scheduler.Config) {
	addAuditSpoolFlag(cmd, &config.AuditSpoolBytes)
	config.AuditLimits = scheduler.DefaultAuditLimits()
	cmd.Flags().Var((*byteSize)(&config.AuditLimits.Bytes), "audit-size", "how much of the fleet's audit trail each server keeps")
	cmd.Flags().DurationVar(&config.AuditLimits.Age, "audit-retention", config.AuditLimits.Age, "how long the servers keep an audit record, if there is room")
}

func auditFilterFlags(cmd *cobra.Command, filter *pb.SearchAuditRequest) {
	flags := cmd.Flags()
	flags.StringVar(&filter.Session, "session", "", "only events of the session with this `ID`")
	flags.StringVar(&filter.Pool, "pool", "", "only events of this `TENANT/POOL`")
	flags.StringVar(&filter.Tenant, "tenant", "", "only events of this tenant")
	flags.StringVar(&filter.Kind, "kind", "", "only events of this `kind`, such as exec, dns, request or stop")
	flags.StringVar(&filter.Trace, "trace", "", "only events of this W3C traceparent's trace, or of this trace `ID`")
	flags.BoolVar(&filter.Denied, "denied", false, "only what was refused")
	flags.BoolVar(&filter.Disowned, "disowned", false, "only events that were not their node's or gateway's to record")
}

// moment is a flag that takes a time, or how long ago.
type moment struct{ at **timestamppb.Timestamp }

func (m moment) Set(text string) error {
	at, err := time.Parse(time.RFC3339, text)
	if ago, durationErr := time.ParseDuration(text); durationErr == nil && ago >= 0 {
		at, err = time.Now().Add(-ago), nil
	}
	if err != nil {
		return errors.New("write how long ago, such as 10m or 48h, or a time, such as 2026-01-31T09:00:00Z")
	}
	*m.at = timestamppb.New(at)
	return nil
}

func (moment) String() string { return "" }

func (moment) Type() string { return "time" }

func (a *app) auditSearchCommand() *cobra.Command {
	var (
		filter    = &pb.SearchAuditRequest{}
		limit     uint
		bySession bool
	)
	cmd := &cobra.Command{
		Use:   "search",
		Short: "List events, oldest first, or the sessions behind them, the most suspect first",
		Example: `  bulkhead audit search --pool acme/triage --since 30m --denied --by-session
  bulkhead audit search --kind stop --since 24h --json`,
		Args: takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			if bySession {
				return a.searchBySession(ctx, filter, limit)
			}
			found, err := a.searchAudit(ctx, filter, limit)
			if err != nil {
				return err
			}
			return a.print(found, func(p *page) {
				p.row(auditColumns...)
				for _, record := range found.GetRecords() {
					p.row(auditRow(record)...)
				}
			})
		}),
	}
	auditFilterFlags(cmd, filter)
	cmd.Flags().Var(moment{&filter.Since}, "since", "only events from this time on, or from so long ago")
	cmd.Flags().Var(moment{&filter.Until}, "until", "only events before this time, or before so long ago")
	cmd.Flags().BoolVar(&bySession, "by-session", false, "count the events of each session")
	addLimitFlag(cmd, &limit)
	return cmd
}

func (a *app) searchAudit(ctx context.Context, filter *pb.SearchAuditRequest, limit uint) (*pb.SearchAuditResponse, error) {
	records, next, err := fetchPages(limit, func(size uint32, token string) ([]*pb.AuditRecord, string, error) {
		filter.PageSize, filter.PageToken = size, token
		found, err := a.client.Audit.SearchAudit(ctx, filter)
		return found.GetRecords(), found.GetNextPageToken(), err
	})
	return &pb.SearchAuditResponse{Records: records, NextPageToken: next}, err
}

func (a *app) auditTailCommand() *cobra.Command {
	request := &pb.TailAuditRequest{Filter: &pb.SearchAuditRequest{}}
	cmd := &cobra.Command{
		Use:     "tail",
		Short:   "Print events as they arrive",
		Example: "  bulkhead audit tail --pool acme/triage --denied",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			var table growingTable
			for rows := [][]any{auditColumns}; ; {
				news, err := a.client.Audit.TailAudit(ctx, request)
				if err != nil {
					return err
				}
				if request.PageToken == "" {
					a.notef("waiting for events")
				}
				request.PageToken = news.GetNextPageToken()
				for _, record := range news.GetRecords() {
					if err := a.printItem(record, func(p *page) { table.write(p, append(rows, auditRow(record))) }); err != nil {
						return err
					}
					rows = nil
				}
				if len(news.GetRecords()) < maxPageSize {
					time.Sleep(tailPeriod)
				}
			}
		}),
	}
	auditFilterFlags(cmd, request.Filter)
	return cmd
}

var auditColumns = []any{"TIME", "SEEN BY", "SESSION", "KIND", "ACTION", "OUTCOME", "WHAT"}

const sessionColumn = 2

// auditRow puts whatever a guest may have chosen last, and quotes it, so that it cannot pass for another column.
func auditRow(record *pb.AuditRecord) []any {
	e := record.GetEvent()
	facts := map[string]string{}
	maps.Copy(facts, e.GetDetails())
	for name, value := range map[string]string{"who": e.GetWho(), "rule": e.GetRule(), "reason": e.GetReason()} {
		if value != "" {
			facts[name] = value
		}
	}
	if e.GetCount() > 0 {
		facts["count"] = fmt.Sprint(e.GetCount())
	}
	what := formatPairs(facts)
	if subject := e.GetSubject(); strings.Contains(subject, "=") { // Or it could pass for one of the facts.
		what = strconv.Quote(subject) + " " + what
	} else if subject != "" {
		what = formatWords([]string{subject}) + " " + what
	}
	word := func(text string) string { return audit.Printable(strings.ReplaceAll(text, " ", "_"), 40) }
	return []any{
		e.GetTime().AsTime().Format("2006-01-02T15:04:05.000Z"), chain.WriterOf(record.GetProducer()),
		word(e.GetSession()), word(e.GetKind()), word(e.GetAction()), word(e.GetOutcome()), strings.TrimSpace(what),
	}
}
