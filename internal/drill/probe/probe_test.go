package probe

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
)

func TestScannerFindsMarksHoweverTheyAreCut(t *testing.T) {
	first, second := MarkPrefix+strings.Repeat("A", 26), MarkPrefix+strings.Repeat("7", 26)
	text := MarkPrefix + first + "\x00" + MarkPrefix + strings.Repeat("*", 26) + first + second
	for size := 1; size <= len(text); size++ {
		var found Scanner
		for piece := range slices.Chunk([]byte(text), size) {
			_, _ = found.Write(piece)
		}
		if !slices.Equal(found.Marks, []string{first, second}) {
			t.Fatalf("in pieces of %d: got %q", size, found.Marks)
		}
	}
}

func TestARefusalsRuleIsReadFromItsHead(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/refused" {
			w.Header().Set("Bulkhead-Rule", "busy")
		}
		http.Error(w, "\r\nBulkhead-Rule: body", http.StatusServiceUnavailable)
	}))
	defer server.Close()
	for path, want := range map[string]string{"/refused": "busy", "/": ""} {
		reply := Run(Step{Do: Get, Address: server.Listener.Addr().String(), Host: "decoy.test", Path: path})
		if reply.Rule != want || reply.Said != "HTTP/1.1 503 Service Unavailable" {
			t.Errorf("%s: got %+v", path, reply)
		}
	}
}

func TestAStepThatWasNotCarriedOutIsAFault(t *testing.T) {
	for _, step := range []Step{{Do: "dance"}, {Do: Get, Address: "no port"}, {Do: Leave, Paths: []string{t.TempDir()}}} {
		if reply := Run(step); reply.Fault == "" {
			t.Errorf("%+v: got %+v", step, reply)
		}
	}
	if reply := Run(Step{Do: Get, Socket: t.TempDir() + "/none"}); reply.Fault != "" || reply.Said == "" {
		t.Errorf("a socket that is not there: got %+v", reply)
	}
}
