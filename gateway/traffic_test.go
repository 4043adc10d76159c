package gateway

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func TestAReportOfTrafficIsRepeatedUnchangedUntilItIsAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		due, answering := make(chan string, 3), make(chan struct{})
		var sent []string
		r := &trafficReporter{
			take: func() ([]*wire.SessionTraffic, bool) {
				if len(due) == 0 {
					return nil, false
				}
				return []*wire.SessionTraffic{{Session: <-due}}, len(due) > 0
			},
			send: func(_ context.Context, request *wire.ReportRequest) (*wire.ReportResponse, error) {
				sent = append(sent, fmt.Sprint(request.Traffic.Mark.Sequence, request.Traffic.Sessions[0].Session))
				select {
				case <-answering:
					return &wire.ReportResponse{}, nil
				default:
					return nil, errors.New("the answer was lost")
				}
			},
		}
		run := func() {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			_ = r.keepReporting(ctx) // It ends with its context.
		}
		if run(); len(sent) > 0 {
			t.Fatalf("with no traffic it sent %v", sent)
		}
		due <- "a"
		due <- "b"
		run()
		due <- "c"
		close(answering)
		before := len(sent)
		r.finish(t.Context())
		if want := []string{"1a", "2b", "3c"}; !slices.Equal(sent[before:], want) || !slices.Equal(slices.Compact(sent), want) {
			t.Errorf("it sent %v, want %v with the first repeated", sent, want)
		}
	})
}
