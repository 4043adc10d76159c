package e2b

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	rpc "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
)

// rig is the endpoint before a fleet whose answers a test scripts, for what a real one does only when it is in
// trouble. The server's own tests have the real fleet, and the end-to-end tests the real SDKs.
type rig struct {
	t      *testing.T
	fleet  *http.ServeMux
	url    string
	header http.Header
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newRig(t *testing.T, roomPatience time.Duration) *rig {
	t.Parallel()
	r := &rig{t: t, fleet: http.NewServeMux()}
	upstream := httptest.NewUnstartedServer(r.fleet)
	upstream.EnableHTTP2 = true
	upstream.StartTLS()
	t.Cleanup(upstream.Close)
	roots := x509.NewCertPool()
	roots.AddCert(upstream.Certificate())
	client, err := api.NewClient(api.Config{Addrs: []string{upstream.URL}, RootCAs: roots, RetryFor: -1})
	must(t, err)
	t.Cleanup(client.Close)
	ring, err := keyring.Create(filepath.Join(t.TempDir(), "keyring"))
	must(t, err)

	e := &endpoint{fleet: client, ring: ring, roomPatience: roomPatience}
	server := httptest.NewServer(e.handler())
	t.Cleanup(server.Close)
	r.url, r.header = server.URL, http.Header{"X-Api-Key": {"key"}, "E2b-Sandbox-Id": {"s"}, "X-Access-Token": {e.accessToken("key", "s")}}
	return r
}

// answer has the fleet give one answer, and returns the requests for it.
func answer[Request, Response any](r *rig, procedure string, response *Response) <-chan *Request {
	requests := make(chan *Request, 10)
	r.fleet.Handle(procedure, connect.NewUnaryHandlerSimple(procedure, func(_ context.Context, request *Request) (*Response, error) {
		requests <- request
		return response, nil
	}))
	return requests
}

// stream has the fleet send these messages, and then do as then does.
func stream[Request, Response any](r *rig, procedure string, then func(context.Context) error, messages ...*Response) {
	r.fleet.Handle(procedure, connect.NewServerStreamHandlerSimple(procedure, func(ctx context.Context, _ *Request, out *connect.ServerStream[Response]) error {
		for _, message := range messages {
			if err := out.Send(message); err != nil {
				return err
			}
		}
		return then(ctx)
	}))
}

func silence(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

// Do makes the rig a connect.HTTPClient.
func (r *rig) Do(request *http.Request) (*http.Response, error) {
	for name, values := range r.header {
		request.Header[name] = values
	}
	return http.DefaultClient.Do(request)
}

func (r *rig) call(ctx context.Context, method, path, kind string, body io.Reader) (status int, answer string, err error) {
	request, err := http.NewRequestWithContext(ctx, method, r.url+path, body)
	must(r.t, err)
	request.Header.Set("Content-Type", kind)
	response, err := r.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	return response.StatusCode, string(content), err
}

func (r *rig) wantPost(path, kind, body string, wantStatus int, saying string) {
	r.t.Helper()
	status, answer, err := r.call(r.t.Context(), http.MethodPost, path, kind, strings.NewReader(body))
	if err != nil || status != wantStatus || !strings.Contains(answer, saying) {
		r.t.Errorf("%s: got %d %.300s (%v), want %d and %q", path, status, answer, err, wantStatus, saying)
	}
}

// creating scripts a create up to the states that its session goes through, and returns the stops that follow.
func (r *rig) creating(then func(context.Context) error, states ...*pb.Session) <-chan *pb.StopSessionRequest {
	answer[pb.GetOwnTokenRequest](r, rpc.TokenServiceGetOwnTokenProcedure, &pb.Token{Role: api.RoleHarness, Tenant: "a", Pools: []string{"a/x"}})
	answer[pb.GetFleetRequest](r, rpc.FleetServiceGetFleetProcedure, &pb.Fleet{Pools: []*pb.Pool{{Tenant: "a", Name: "x", Memory: "128MiB", Ttl: durationpb.New(time.Hour)}}})
	answer[pb.CreateSessionsRequest](r, rpc.SessionServiceCreateSessionsProcedure, &pb.CreateSessionsResponse{Sessions: []*pb.Session{{Id: "s"}}})
	answer[pb.ExplainSessionRequest](r, rpc.SessionServiceExplainSessionProcedure, &pb.Explanation{Summary: "every core is taken"})
	stream[pb.WatchSessionsRequest](r, rpc.SessionServiceWatchSessionsProcedure, then, &pb.WatchSessionsResponse{Sessions: states, CaughtUp: true})
	return answer[pb.StopSessionRequest](r, rpc.SessionServiceStopSessionProcedure, &pb.Session{})
}

const createBase = `{"templateID": "base"}`

func TestACreateThatFailsSaysWhyAndLeavesNothing(t *testing.T) {
	for saying, c := range map[string]struct {
		patience time.Duration
		states   []*pb.Session
		status   int
	}{
		"every core is taken":   {time.Millisecond, []*pb.Session{{State: api.SessionPending}}, 503},
		"cannot pull the image": {time.Hour, []*pb.Session{{State: api.SessionStarting}, {State: api.SessionFailed, Reason: "cannot pull the image"}}, 422},
		"hold of kind operator": {time.Hour, []*pb.Session{{State: api.SessionPaused, Holds: []*pb.Hold{{Kind: api.HoldOperator}}}}, 423},
		"ended long ago":        {time.Hour, nil, 422},
	} {
		t.Run(saying, func(t *testing.T) {
			r := newRig(t, c.patience)
			stops := r.creating(silence, c.states...)
			r.wantPost("/v2/sandboxes", "application/json", createBase, c.status, saying)
			if len(stops) != 1 {
				t.Errorf("the session was stopped %d times", len(stops))
			}
		})
	}
}

func TestACreateWhoseClientHangsUpIsUndone(t *testing.T) {
	r := newRig(t, time.Hour)
	ctx, hangUp := context.WithCancel(t.Context())
	stops := r.creating(func(ctx context.Context) error { hangUp(); return silence(ctx) }, &pb.Session{State: api.SessionStarting})
	if _, _, err := r.call(ctx, http.MethodPost, "/v2/sandboxes", "application/json", strings.NewReader(createBase)); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	if stop := <-stops; stop.GetId() != "s" {
		t.Errorf("stopped %v", stop)
	}
}

func TestAFileThatBreaksOffIsNotReadAsWhole(t *testing.T) {
	r := newRig(t, 0)
	stream[pb.FileRequest](r, rpc.GuestServiceReadFileProcedure, func(context.Context) error { return errors.New("the disk failed") },
		&pb.ReadFileResponse{Data: bytes.Repeat([]byte("x"), 1<<20)})
	if status, content, err := r.call(t.Context(), http.MethodGet, "/files?path=f", "", nil); err == nil {
		t.Errorf("read %d bytes with status %d and no error", len(content), status)
	}
}

func TestAnUploadThatIsWrongOrCutShortWritesNothing(t *testing.T) {
	r := newRig(t, 0)
	written := make(chan string, 10)
	r.fleet.Handle(rpc.GuestServiceWriteFileProcedure, connect.NewClientStreamHandlerSimple(rpc.GuestServiceWriteFileProcedure,
		func(_ context.Context, in *connect.ClientStream[pb.WriteFileRequest]) (*pb.FileInfo, error) {
			var path, content string
			for in.Receive() {
				path, content = path+in.Msg().GetPath(), content+string(in.Msg().GetData())
			}
			if in.Err() == nil {
				written <- path + "=" + content
			}
			return &pb.FileInfo{Path: path}, in.Err()
		}))
	const form, part = "multipart/form-data; boundary=b", "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"dir/f\"\r\n\r\ncontent"
	r.wantPost("/files", form, part, 400, "cannot read the upload")
	r.wantPost("/files", form, strings.Replace(part, `"file"`, `"mode"`, 1), 400, "only fields named")
	r.wantPost("/files", form, "--b--", 400, "no file")
	r.wantPost("/files?path=f", "text/plain", "content", 400, "Content-Type")
	r.wantPost("/files?path=f&mode=0755", "application/octet-stream", "content", 400, "does not support the parameter mode")
	r.wantPost("/files", form, part+"\r\n--b--", 200, `"name":"f"`)
	if got := <-written; got != "dir/f=content" || len(written) > 0 {
		t.Errorf("wrote %q, and %d more", got, len(written))
	}
}

func TestAGuestCannotMakeAListOfAnySize(t *testing.T) {
	for name, file := range map[string]*pb.FileInfo{"many": {}, "long": {Path: strings.Repeat("x", 4000)}} {
		t.Run(name, func(t *testing.T) {
			r, batch := newRig(t, 0), &pb.ListDirectoryResponse{Files: slices.Repeat([]*pb.FileInfo{file}, 100)}
			stream[pb.ListDirectoryRequest](r, rpc.GuestServiceListDirectoryProcedure, silence, slices.Repeat([]*pb.ListDirectoryResponse{batch}, maxEntries/100+1)...)
			r.wantPost(filesystemService+"ListDir", "application/json", `{"path": "/"}`, 400, "list fewer levels")
		})
	}
}

func TestMessagesAreStrictAndBounded(t *testing.T) {
	r := newRig(t, 0)
	for body, saying := range map[string]string{
		`{"process": {"tag": "web"}}`:          `does not support the option \"tag\"`,
		`{"process": {"pid": -1}}`:             "cannot read the request",
		`{"process": {"pid": 1}} {}`:           "more follows",
		`{"signal": "SIGNAL_SIGHUP"}`:          "SIGNAL_SIGTERM or SIGNAL_SIGKILL",
		`{"signal": "SIGNAL_SIGKILL", "a": 1}`: `does not support the option \"a\"`,
	} {
		r.wantPost(processService+"SendSignal", "application/json", body, 400, saying)
	}
	r.wantPost(processService+"SendInput", "application/json", strings.Repeat(" ", maxMessageBytes+1), 429, "larger than")
}

// start returns the events of a command, as JSON.
func (r *rig) start(then func(context.Context) error, outputs ...*pb.Output) (next func() (string, error)) {
	answer[pb.StartProcessRequest](r, rpc.GuestServiceStartProcessProcedure, &pb.StartProcessResponse{Pid: 7})
	var events []*pb.ProcessEvent
	for _, output := range outputs {
		events = append(events, &pb.ProcessEvent{Event: &pb.ProcessEvent_Output{Output: output}})
	}
	stream[pb.AttachProcessRequest](r, rpc.GuestServiceAttachProcessProcedure, then, events...)
	client := connect.NewClient[startRequest, json.RawMessage](r, r.url+processService+"Start", connect.WithCodec(strictJSON{}))
	received, err := client.CallServerStream(r.t.Context(), connect.NewRequest(&startRequest{}))
	must(r.t, err)
	next = func() (string, error) {
		if !received.Receive() {
			return "", received.Err()
		}
		return string(*received.Msg()), nil
	}
	if first, err := next(); first != `{"event":{"start":{"pid":7}}}` {
		r.t.Fatalf("the first event is %s (%v)", first, err)
	}
	return next
}

func TestASilentCommandIsKeptAlive(t *testing.T) {
	r := newRig(t, 0)
	r.header.Set("Keepalive-Ping-Interval", "1")
	if event, err := r.start(silence)(); event != `{"event":{"keepalive":{}}}` {
		t.Errorf("got %s (%v)", event, err)
	}
}

func TestOutputWithAGapIsAnError(t *testing.T) {
	next := newRig(t, 0).start(silence, &pb.Output{Data: []byte("a"), Stderr: true}, &pb.Output{Offset: 5, Data: []byte("b")})
	if event, err := next(); event != `{"event":{"data":{"stderr":"YQ=="}}}` {
		t.Errorf("got %s (%v)", event, err)
	}
	if event, err := next(); connect.CodeOf(err) != connect.CodeDataLoss || !strings.Contains(err.Error(), "4 bytes") {
		t.Errorf("got %s (%v)", event, err)
	}
}
