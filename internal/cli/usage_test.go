package cli

import (
	"context"
	"encoding/csv"
	"encoding/json"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/testing/protocmp"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

var usageTime = time.Date(2030, 1, 2, 3, 4, 5, 6e6, time.UTC)

var usageRecords = []*pb.UsageRecord{{
	Id: "s-1", Kind: api.UsageFinal, Session: "s-1", Tenant: "acme", Pool: "acme/main", Node: "n1", State: api.SessionExited, Vcpus: 2, MemoryMib: 128,
	StartTime: timestamppb.New(usageTime.Add(-1500 * time.Millisecond)), EndTime: timestamppb.New(usageTime),
	PlacedMs: 1500, CoreUs: 499500, MemoryMibMs: 192000, HeldMs: 7, ParkedMs: 20, Labels: map[string]string{"team": "\x1b[2Jred"},
	Destinations: []*pb.DestinationUsage{{Destination: "db", BytesSent: 1, BytesReceived: 2}, {Destination: "git", BytesSent: 10, BytesReceived: 20}},
}, {
	Id: "s-1.ab", Kind: api.UsageTraffic, Session: "s-1", Tenant: "acme", Pool: "acme/main", EndTime: timestamppb.New(usageTime),
	Destinations: []*pb.DestinationUsage{{Destination: "db", BytesReceived: 5}},
}}

// fakeUsage has usageRecords, in pages of one. Its cursors count them, and "behind" has missed some.
type fakeUsage struct{}

func (fakeUsage) ListUsage(_ context.Context, request *pb.ListUsageRequest) (*pb.ListUsageResponse, error) {
	page := &pb.ListUsageResponse{}
	if request.Cursor == "behind" {
		if page.IncompleteUntil = timestamppb.New(usageTime); !request.SkipGap {
			return nil, transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalUsageGap}, "the cursor has fallen behind")
		}
	}
	from, _ := strconv.Atoi(request.Cursor)
	to := min(from+1, len(usageRecords))
	page.Records, page.Cursor, page.More = usageRecords[from:to], strconv.Itoa(to), to < len(usageRecords)
	return page, nil
}

func (fakeUsage) ListLiveUsage(context.Context, *pb.ListLiveUsageRequest) (*pb.ListLiveUsageResponse, error) {
	return &pb.ListLiveUsageResponse{Records: []*pb.UsageRecord{{Kind: api.UsageLive, Session: "s-2"}}}, nil
}

const usageHeader = "id,kind,session,tenant,pool,node,state,drill,vcpus,memory_mib,start_time,end_time," +
	"placed_seconds,core_seconds,memory_mib_seconds,held_seconds,parked_seconds,bytes_sent,bytes_received,destinations,labels\n"

func TestUsageAsATableCSVAndJSON(t *testing.T) {
	f := newFakeFleet(t)
	f.command("usage").exits(0, "--cursor 2").prints(`TIME                  SESSION  POOL       KIND     CORE-S  MIB-S    HELD-S  PARKED-S  SENT  RECEIVED  LABELS
2030-01-02T03:04:05Z  s-1      acme/main  final    0.499   192.000  0.007   0.020     11    22        "team=\x1b[2Jred"
2030-01-02T03:04:05Z  s-1      acme/main  traffic  0.000   0.000    0.000   0.000     0     5         -
`)
	f.command("usage --csv --limit 1").exits(0, "--cursor 1").prints(usageHeader +
		`s-1,final,s-1,acme,acme/main,n1,exited,false,2,128,2030-01-02T03:04:03.506Z,2030-01-02T03:04:05.006Z,1.500,0.499500,192.000,0.007,0.020,11,22,` +
		`"{""db"":{""bytes_received"":2,""bytes_sent"":1},""git"":{""bytes_received"":20,""bytes_sent"":10}}","{""team"":""\u001b[2Jred""}"` + "\n")

	list := &pb.ListUsageResponse{}
	must(t, protojson.Unmarshal([]byte(f.command("usage --json --tenant acme --label team=red").exits(0).stdout.String()), list))
	equal(t, list, &pb.ListUsageResponse{Records: usageRecords, Cursor: "2"}, protocmp.Transform())
	requests := requestsOf[*pb.ListUsageRequest](f)
	equal(t, requests[len(requests)-1].Filter, &pb.UsageFilter{Tenant: "acme", Labels: map[string]string{"team": "red"}}, protocmp.Transform())

	contains(t, f.command("usage --live --csv").exits(0).stdout.String(), "\n,live,s-2,")
	f.command("usage --live --cursor 1").exits(exitUsage, "takes no cursor")
	f.command("usage --csv --json").exits(exitUsage, "choose one")
}

func TestTheCursorFileMovesOnlyPastWhatWasPrinted(t *testing.T) {
	f := newFakeFleet(t)
	const line = "usage --csv --cursor-file cursor"
	f.command(line + " --limit 1").exits(0)
	equal(t, f.read("cursor"), "1\n")

	unwritable, err := os.Open(f.write("read-only", ""))
	must(t, err)
	defer unwritable.Close()
	failing := f.command(line)
	failing.Stdout = unwritable
	failing.exits(exitFailure, "cannot write the output")
	contains(t, f.command(line).exits(0).stdout.String(), usageHeader+"s-1.ab,traffic,")
	f.command(line).exits(0).prints(usageHeader)

	f.write("cursor", "behind\n")
	f.command(line).exits(exitFailure, "fallen behind").prints("")
	f.command(line+" --skip-gap").exits(0, "up to 2030-01-02T03:04:05Z are no longer kept")
	equal(t, f.read("cursor"), "2\n")
	f.write("cursor", "")
	f.command(line).exits(exitFailure, "holds no cursor")
}

func TestNoCellOfTheUsageCSVCanBecomeAFormula(t *testing.T) {
	for _, text := range []string{
		"=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\n=1", "\u00a0=1", "\ufeff=1", "\u202e=1", "\x00=1", "＝1", `"=1`, `a",=1`, "a;=1", "a\t=1", "a\r\n=1", "a\u009b2J😀",
	} {
		var out strings.Builder
		must(t, writeUsageCSV(&out, []*pb.UsageRecord{{
			Id: text, Kind: text, Session: text, Tenant: text, Pool: text, Node: text, State: text,
			Labels: map[string]string{text: text}, Destinations: []*pb.DestinationUsage{{Destination: text}},
		}}))
		rows, err := csv.NewReader(strings.NewReader(out.String())).ReadAll()
		must(t, err)
		equal(t, len(rows), 2)
		for _, cell := range rows[1] {
			if strings.IndexAny(strings.TrimLeft(cell, " \u00a0\ufeff\""), "=+-@＝") == 0 || strings.Contains(cell, ";") || strings.ContainsFunc(cell, drivesTerminal) {
				t.Errorf("%q gave the cell %q", text, cell)
			}
		}
		var labels map[string]string
		must(t, json.Unmarshal([]byte(rows[1][len(usageColumns)-1]), &labels))
		equal(t, labels, map[string]string{text: text})
	}
}
