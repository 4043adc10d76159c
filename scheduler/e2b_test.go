package scheduler_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// sdk sends what an E2B SDK would.
type sdk struct {
	t      *testing.T
	client *http.Client
	url    string
	header http.Header
}

type sandbox struct{ SandboxID, TemplateID, EnvdAccessToken string }

func (k sdk) with(name, value string) sdk {
	k.header = maps.Clone(k.header)
	k.header.Set(name, value)
	return k
}

// inside has the sandbox's token, and not the key.
func (k sdk) inside(s sandbox) sdk {
	k.header = http.Header{"E2b-Sandbox-Id": {s.SandboxID}, "X-Access-Token": {s.EnvdAccessToken}}
	return k
}

func (k sdk) open(call, body string) *http.Response {
	k.t.Helper()
	method, path, _ := strings.Cut(call, " ")
	request := get(http.NewRequestWithContext(k.t.Context(), method, k.url+path, strings.NewReader(body)))(k.t)
	request.Header.Set("Content-Type", "application/json")
	maps.Copy(request.Header, k.header)
	return get(k.client.Do(request))(k.t)
}

func (k sdk) want(call, body string, status int, saying string) (answer []byte, header http.Header) {
	k.t.Helper()
	response := k.open(call, body)
	defer response.Body.Close()
	answer = get(io.ReadAll(response.Body))(k.t)
	if response.StatusCode != status || !bytes.Contains(answer, []byte(saying)) {
		k.t.Fatalf("%s %.100s: got %d %s, want %d and %q", call, body, response.StatusCode, answer, status, saying)
	}
	return answer, response.Header
}

func (k sdk) sandbox(call, body string, status int) (s sandbox) {
	k.t.Helper()
	answer, _ := k.want(call, body, status, "")
	must(k.t, json.Unmarshal(answer, &s))
	return s
}

func (k sdk) create(template string) sandbox {
	k.t.Helper()
	return k.sandbox("POST /v2/sandboxes", `{"templateID": "`+template+`"}`, http.StatusCreated)
}

// AttachProcess is silent until its caller goes.
func (g *simulatedGuests) AttachProcess(ctx context.Context, _ *pb.AttachProcessRequest, _ *connect.ServerStream[pb.ProcessEvent]) error {
	<-ctx.Done()
	return ctx.Err()
}

func (g *simulatedGuests) Wake(context.Context, *pb.WakeRequest) (*pb.WakeResponse, error) {
	return &pb.WakeResponse{}, nil
}

func (g *simulatedGuests) StatFile(_ context.Context, request *pb.FileRequest) (*pb.FileInfo, error) {
	return &pb.FileInfo{Path: request.GetPath()}, nil
}

func TestTheE2BEndpoint(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{Name: "s1", E2BListener: listen(t)})
	follower := s.joiner(t, "s2")
	follower.config.E2BListener, follower.config.E2BPlainHTTP = listen(t), true
	follower.run(t)
	servers{s, follower}.awaitVoters(t)
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: s.roots()}, ForceAttemptHTTP2: true}}
	t.Cleanup(client.CloseIdleConnections)
	// Each subtest has a tenant of its own, with a node, and a key for its pools "main" and "other".
	start := func(t *testing.T, tenant string) sdk {
		s.serveGuests(t, s.tenant(t, tenant))
		key := s.newToken(t, "sdk", api.RoleHarness, tenant+"/main", tenant+"/other")
		return sdk{t, client, "https://" + s.config.E2BListener.Addr().String(), http.Header{"X-Api-Key": {key}}}
	}
	const stat = "POST /filesystem.Filesystem/Stat"

	t.Run("a template is one of the key's pools", func(t *testing.T) {
		k := start(t, "templates")
		equal(t, "the pool", k.create("main").TemplateID, "templates/main")
		k.want("POST /v2/sandboxes", `{"templateID": "base"}`, 404, "templates/main, templates/other")
		single := k.with("X-Api-Key", s.newToken(t, "single", api.RoleHarness, "templates/other"))
		equal(t, "the default's pool", single.sandbox("POST /sandboxes", `{"templateID": "base", "secure": true}`, 201).TemplateID, "templates/other")
		single.want("POST /v2/sandboxes", `{"templateID": "templates/main"}`, 404, "no template")
	})

	t.Run("no option is ignored", func(t *testing.T) {
		k := start(t, "options")
		for options, saying := range map[string]string{
			`"gpu": 1`:                        `the option \"gpu\"`,
			`"autoResume": {"after": 1}`:      `the option \"after\"`,
			`"allow_internet_access": false`:  "a pool that has tools",
			`"memoryMB": 129`:                 "128 MiB",
			`"secure": false`:                 "secure",
			`"timeout": 0`:                    "at least 1s",
			`"timeout": 3601`:                 "ttl of 1h",
			`"metadata": {"with space": "a"}`: "label name",
		} {
			k.want("POST /v2/sandboxes", `{"templateID": "main", `+options+`}`, 400, saying)
		}
		k.want("POST /v2/sandboxes", strings.Repeat(" ", 4<<20+1), 400, "at most 4194304 bytes")
		for _, query := range []string{"owner=ana", "state=exited", "order=up", "limit=0", "limit=1&limit=2", "template=none", "startedAfter=noon", "nextToken=x", "metadata=a%3D%25"} {
			k.want("GET /v2/sandboxes?"+query, "", 400, "")
		}
		k.want("GET /v2/templates", "", 501, "a template is a pool")
		k.want("GET /secrets", "", 501, "docs/e2b.md")
		equal(t, "sessions", s.list(t, &pb.SessionFilter{Tenant: "options"}), nil)
		k.sandbox("POST /v2/sandboxes", `{"templateID": "other", "allow_internet_access": false, "cpuCount": 1, "memoryMB": 128, "autoPause": false, "mcp": null}`, 201)
	})

	t.Run("the default timeout gives way to the pool's ttl", func(t *testing.T) {
		k, brief := start(t, "brief"), newPool("brief", "other")
		brief.Ttl = durationpb.New(4 * time.Minute)
		s.apply(t, &pb.Fleet{Pools: []*pb.Pool{brief}})
		end := func(id string) time.Duration {
			session := s.session(t, id)
			return session.GetExpiresAt().AsTime().Sub(session.GetStartedAt().AsTime()).Round(time.Second)
		}
		equal(t, "the default", end(k.create("main").SandboxID), 5*time.Minute)
		equal(t, "the default in a brief pool", end(k.create("other").SandboxID), 4*time.Minute)
		id := k.sandbox("POST /v2/sandboxes", `{"templateID": "other", "timeout": 30}`, 201).SandboxID
		k.want("POST /v2/sandboxes/"+id+"/connect", `{"timeout": 300}`, 400, "ttl of 4m")
		equal(t, "after a refusal", end(id), 30*time.Second)
		k.want("POST /v2/sandboxes/"+id+"/connect", "{}", 200, "")
		equal(t, "after a connect", end(id), 4*time.Minute)
	})

	t.Run("pages are full, and in order", func(t *testing.T) {
		k := start(t, "pages")
		first, ended, second, third := k.create("main"), k.create("main"), k.create("other"), k.create("main")
		k.want("DELETE /sandboxes/"+ended.SandboxID, "", 204, "")
		pages := func(query string) (ids [][]string) {
			for token := ""; ids == nil || token != ""; {
				answer, header := k.want("GET /v2/sandboxes?"+query+"&nextToken="+token, "", 200, "")
				var page []sandbox
				must(t, json.Unmarshal(answer, &page))
				ids, token = append(ids, nil), header.Get("X-Next-Token")
				for _, listed := range page {
					ids[len(ids)-1] = append(ids[len(ids)-1], listed.SandboxID+listed.EnvdAccessToken)
				}
			}
			return ids
		}
		equal(t, "newest first", pages("limit=2"), [][]string{{third.SandboxID, second.SandboxID}, {first.SandboxID}})
		equal(t, "one template", pages("order=asc&template=main"), [][]string{{first.SandboxID, third.SandboxID}})
		since := s.session(t, second.SandboxID).GetCreatedAt().AsTime().Format(time.RFC3339Nano)
		equal(t, "since a time", pages("order=asc&limit=1&startedAfter="+since), [][]string{{second.SandboxID}, {third.SandboxID}})
	})

	t.Run("connect lifts only the sandbox's own pause", func(t *testing.T) {
		k := start(t, "holds")
		id := k.create("main").SandboxID
		harness, admin := s.client(t, k.header.Get("X-Api-Key"), s.addr), s.as(t, "holds/admin", api.RoleTenantAdmin)
		for _, c := range []struct {
			by         *api.Client
			scope      *pb.StopRequest
			kindOfHold string
		}{
			{s.Client, stopOf(api.ScopeSession, id), "operator"},
			{s.Client, stopOf(api.ScopeNode, "holds"), "operator"},
			{admin, stopOf(api.ScopeSession, id), "tenant"},
			{harness, stopOf(api.ScopePool, "holds/main"), "harness"},
		} {
			get(c.by.Stops.Pause(t.Context(), c.scope))(t)
			k.want("GET /sandboxes/"+id, "", 200, `"state":"paused"`)
			k.want("POST /sandboxes/"+id+"/pause", "", 204, "")
			k.want("POST /sandboxes/"+id+"/pause", "{}", 409, "already")
			k.want("POST /v2/sandboxes/"+id+"/connect", "{}", 423, fmt.Sprintf("its %s has a hold of kind %s", c.scope.GetScope().GetKind(), c.kindOfHold))
			equal(t, "holds", len(s.session(t, id).GetHolds()), 2)

			c.scope.Kind = c.kindOfHold
			get(c.by.Stops.Resume(t.Context(), c.scope))(t)
			k.want("POST /sandboxes/"+id+"/connect", "{}", 201, `"state":"running"`)
		}
	})

	t.Run("a key reaches only its own pools, and only a harness's is one", func(t *testing.T) {
		k, stranger := start(t, "ours"), start(t, "theirs")
		id := k.create("main").SandboxID
		for call, body := range map[string]string{
			"GET /sandboxes/%s": "", "DELETE /sandboxes/%s": "", "POST /sandboxes/%s/pause": "", "POST /v2/sandboxes/%s/connect": "",
			"POST /sandboxes/%s/timeout": `{"timeout": 1}`,
		} {
			call = fmt.Sprintf(call, id)
			stranger.want(call, body, 404, "no session")
			k.with("X-Api-Key", s.token).want(call, body, 403, "must be a harness's")
			k.with("X-Api-Key", "").want(call, body, 401, "E2B_API_KEY")
			k.with("Origin", "https://example.test").want(call, body, 403, "browsers")
		}
		stranger.want("GET /v2/sandboxes", "", 200, "[]")
		_, header := k.with("Origin", "null").want("OPTIONS /v2/sandboxes", "", 403, "browsers")
		equal(t, "origins allowed", header.Get("Access-Control-Allow-Origin"), "")
		equal(t, "state", s.session(t, id).GetState(), api.SessionRunning)
	})

	t.Run("an access token is for one sandbox on any server, while its key lasts", func(t *testing.T) {
		k := start(t, "access")
		one, other, key := k.create("main"), k.create("main"), k.header.Get("X-Api-Key")
		sealed := get(base64.RawURLEncoding.DecodeString(strings.Split(one.EnvdAccessToken, ".")[2]))(t)
		if strings.Contains(one.EnvdAccessToken+string(sealed), key) {
			t.Error("the token shows the key")
		}
		in, elsewhere := k.inside(one), k.inside(one)
		elsewhere.url = "http://" + follower.config.E2BListener.Addr().String()
		elsewhere.want(stat, `{"path": "/f"}`, 200, `"name":"f"`)
		in.with("E2b-Sandbox-Id", other.SandboxID).want(stat, "{}", 401, "no token for sandbox")
		in.with("X-Access-Token", key).want(stat, "{}", 401, "no token for sandbox")
		in.with("E2b-Sandbox-Port", "8080").want("GET /health", "", 501, "session forward")
		in.with("Sec-Fetch-Site", "cross-site").want("GET /files?path=f", "", 403, "browsers")
		k.with("X-Api-Key", one.EnvdAccessToken).want("GET /v2/sandboxes", "", 401, "")
		wantCode(t, failure(s.client(t, one.EnvdAccessToken, s.addr).Tokens.GetOwnToken(t.Context(), &pb.GetOwnTokenRequest{})), connect.CodeUnauthenticated, "")

		k.want("DELETE /sandboxes/"+other.SandboxID, "", 204, "")
		k.inside(other).want(stat, "{}", 503, "was not found")
		k.inside(other).want("GET /health", "", 502, "was not found")

		running := elsewhere.with("Content-Type", "application/connect+json").open("POST /process.Process/Start", "\x00\x00\x00\x00\x02{}")
		defer running.Body.Close()
		must(t, revokeToken(t, s.Client, "access/sdk"))
		if events := string(get(io.ReadAll(running.Body))(t)); !strings.Contains(events, `"start"`) || !strings.Contains(events, "unauthenticated") {
			t.Errorf("the open stream had %q", events)
		}
		in.want(stat, "{}", 401, "revoked")
		in.want("GET /health", "", 401, "revoked")
	})

	t.Run("a supervised pool's files cannot be changed", func(t *testing.T) {
		k := start(t, "watched")
		in := k.inside(k.create("main"))
		supervise(t, s.Client, "watched/main")
		in.want(stat, `{"path": "f"}`, 200, "")
		for _, change := range []string{"MakeDir", "Move", "Remove"} {
			in.want("POST /filesystem.Filesystem/"+change, "{}", 403, "supervised")
		}
		in.with("Content-Type", "application/octet-stream").want("POST /files?path=f", "content", 403, "supervised")
	})

	equal(t, "faults in the log", s.log.find(logLine{Level: "error"}), nil)
}

// exposed is a listener on loopback that gives another address as its own.
type exposed struct{ net.Listener }

func (exposed) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4zero, Port: 7422} }

func TestPlainHTTPForE2BIsOnlyForLoopback(t *testing.T) {
	t.Parallel()
	config := scheduler.Config{DataDir: t.TempDir(), Listener: listen(t), E2BListener: exposed{listen(t)}, E2BPlainHTTP: true}
	wantText(t, scheduler.Run(t.Context(), config), "use a loopback address")
}
