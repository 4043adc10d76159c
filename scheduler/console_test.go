package scheduler_test

import (
	"crypto/tls"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// browse sends what a browser would that tells only the page's origin. A body makes it a call.
func (s *server) browse(t *testing.T, origin, path, body string) (status int, content string) {
	t.Helper()
	method := map[bool]string{true: http.MethodGet, false: http.MethodPost}[body == ""]
	request := get(http.NewRequestWithContext(t.Context(), method, "https://"+s.addr+path, strings.NewReader(body)))(t)
	request.Header = http.Header{"Origin": {origin}, "Authorization": {"Bearer " + s.token}, "Content-Type": {"application/json"}}
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: s.roots()}}}
	defer client.CloseIdleConnections()
	response, err := client.Do(request)
	must(t, err)
	defer response.Body.Close()
	return response.StatusCode, string(get(io.ReadAll(response.Body))(t))
}

func TestEveryServerHasAConsoleAndRefusesOtherOrigins(t *testing.T) {
	t.Parallel()
	all := startServers(t, 2, scheduler.Config{})
	leader := all.leader(t)
	follower := all.without(leader)[0]
	const pause, elsewhere = `{"scope": {"kind": "fleet"}, "idempotency_key": "once"}`, "https://elsewhere.example.test"
	holds := func() int { return len(get(leader.Stops.ListHolds(t.Context(), &pb.ListHoldsRequest{}))(t).GetHolds()) }
	answers := func(s *server, origin, path, body string, want int) {
		t.Helper()
		testkit.Eventually(t, func() error { // A busy machine may bring an election.
			status, content := s.browse(t, origin, path, body)
			if status != want && status != http.StatusServiceUnavailable {
				t.Fatalf("%s from %s: got status %d (%s), want %d", path, origin, status, content, want)
			}
			return check(status == want, "%s", content)
		})
	}

	for _, s := range all {
		answers(s, elsewhere, bulkheadv1connect.StopServicePauseProcedure, pause, http.StatusForbidden)
		answers(s, elsewhere, "/.well-known/jwks.json", "", http.StatusOK)
	}
	equal(t, "holds from another origin", holds(), 0)
	answers(follower, "https://"+follower.addr, bulkheadv1connect.StopServicePauseProcedure, pause, http.StatusOK)
	equal(t, "holds from a follower's console", holds(), 1)

	leader.stop()
	leader.vacate()
	testkit.Eventually(t, func() error {
		status, _ := follower.browse(t, "https://"+follower.addr, bulkheadv1connect.TokenServiceGetOwnTokenProcedure, "{}")
		return check(status == http.StatusServiceUnavailable, "there still is a leader")
	})
	status, page := follower.browse(t, elsewhere, "/", "")
	equal(t, "with no leader, / leads to the console", status == http.StatusOK && strings.Contains(page, "<title>Bulkhead"), true)
}

func TestANodeSaysWhoHasItsCores(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	s.tenant(t, "acme")
	for _, pool := range []string{"acme/main", "acme/main", "acme/other"} {
		s.running(t, pool, "")
	}
	equal(t, "cores by pool", s.awaitNode(t, "acme", api.NodeReady, "").GetCoresByPool(), map[string]uint32{"acme/main": 2, "acme/other": 1})
}
