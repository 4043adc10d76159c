package transport_test

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// say answers with a name, or echoes a stream. It is unavailable to, or ignores, a path that says so.
func say(name string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/unavailable":
			w.WriteHeader(http.StatusServiceUnavailable)
		case "/ignore":
			<-r.Context().Done()
		case "/stream":
			for lines := bufio.NewScanner(r.Body); http.NewResponseController(w).Flush() == nil && lines.Scan(); {
				_, _ = w.Write(lines.Bytes())
			}
		default:
			_, _ = io.WriteString(w, name)
		}
	}
}

func wantServer(t *testing.T, client *transport.Client, want string) {
	t.Helper()
	if got, err := post(t.Context(), client, "/", nil); err != nil || got != want {
		t.Fatalf("got %q, %v, want an answer from %q", got, err, want)
	}
}

// awaitServer allows for a call that is lost with its connection, and for a busy machine, where an
// address can miss its head start.
func awaitServer(t *testing.T, client *transport.Client, want string) {
	t.Helper()
	testkit.Eventually(t, func() error {
		got, err := post(t.Context(), client, "/", nil)
		if err == nil && got != want {
			_, _ = post(t.Context(), client, "/unavailable", nil)
			return errors.New("the answer is from " + got)
		}
		return err
	})
}

// openStream returns a function that sends one byte through a stream and back.
func openStream(ctx context.Context, t *testing.T, client *transport.Client) (roundTrip func() error) {
	body, feed := io.Pipe()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, transport.BaseURL+"/stream", body)
	must(t, err)
	response, err := client.Do(request)
	must(t, err)
	t.Cleanup(func() { _ = response.Body.Close() })
	return func() error {
		_, _ = io.WriteString(feed, "x\n") // A failure shows in the read.
		_, err := io.ReadFull(response.Body, make([]byte, 1))
		return err
	}
}

// warm connects to every server and comes back to the first, so that no later move needs a race.
func warm(t *testing.T, client *transport.Client, names ...string) {
	for _, name := range append(names, names[0]) {
		awaitServer(t, client, name)
	}
}

func TestAClientPassesOverDeadAndHungServers(t *testing.T) {
	t.Parallel()
	client, cables := connect(t, say("a"), say("b"), say("c"))
	cables[0].Cut()
	cables[1].Hang()
	wantServer(t, client, "c")
	tried := cables[1].Accepted()
	wantServer(t, client, "c")
	if tried > 1 || cables[2].Accepted() != 1 {
		t.Errorf("the hung server got %d connections and the good one %d", tried, cables[2].Accepted())
	}
}

func TestOnlyARequestThatNoServerSawIsUnsent(t *testing.T) {
	t.Parallel()
	abort := func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }
	client, cables := connect(t, abort, abort)
	if _, err := post(t.Context(), client, "/", nil); err == nil || transport.Unsent(err) {
		t.Errorf("a request that a server dropped ended in %v", err)
	}
	client.Close()
	cables[0].Cut()
	cables[1].Hang()
	testkit.Eventually(t, func() error {
		_, err := post(t.Context(), client, "/", nil)
		if !transport.Unsent(err) || errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), cables[0].Addr) {
			return errors.Join(errors.New("the error does not say that no server was reached"), err)
		}
		return nil
	})
}

func TestCallsThatFailTogetherMoveTheClientOnce(t *testing.T) {
	t.Parallel()
	const calls = 8
	var arrived, ended sync.WaitGroup
	arrived.Add(calls)
	client, _ := connect(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/together" {
			arrived.Done()
			arrived.Wait()
			r.URL.Path = "/unavailable"
		}
		say("a")(w, r)
	}, say("b"), say("c"))
	warm(t, client, "a", "b", "c")
	for range calls {
		ended.Go(func() { _, _ = post(t.Context(), client, "/together", nil) })
	}
	ended.Wait()
	wantServer(t, client, "b")
}

func TestMovingOnLeavesOpenStreamsAlone(t *testing.T) {
	t.Parallel()
	client, cables := connect(t, say("a"), say("b"), say("c"))
	warm(t, client, "a", "b", "c")
	tracked, moveOn := transport.Track(t.Context())
	roundTrip := openStream(tracked, t, client)
	connections := cables[0].Accepted()

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	_, _ = post(cancelled, client, "/ignore", nil)
	wantServer(t, client, "a")

	moveOn()
	moveOn()
	wantServer(t, client, "b")
	hurried, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, _ = post(hurried, client, "/ignore", nil)
	wantServer(t, client, "c")
	_, _ = post(t.Context(), client, "/unavailable", nil)
	wantServer(t, client, "a")
	if cables[0].Accepted() != connections {
		t.Error("the client came back to a server by a new connection")
	}

	client.Close()
	must(t, roundTrip())
}

func TestAHungServersCallsEndOnceAnotherAnswers(t *testing.T) {
	t.Parallel()
	client, cables := connect(t, say("a"), say("b"))
	awaitServer(t, client, "a")
	roundTrip := openStream(t.Context(), t, client)
	cables[0].Hang()
	if err := roundTrip(); err == nil || !strings.Contains(err.Error(), "stopped answering") {
		t.Errorf("the stream ended in %v", err)
	}
	wantServer(t, client, "b")
}

func TestAStreamOutlastsASilenceWhenThereIsNowhereElseToGo(t *testing.T) {
	t.Parallel()
	client, cables := connect(t, say("a"))
	roundTrip := openStream(t.Context(), t, client)
	heal := cables[0].Hang()
	testkit.Eventually(t, func() error {
		if cables[0].Accepted() < 2 {
			return errors.New("the client has not noticed the silence")
		}
		return nil
	})
	heal()
	must(t, roundTrip())
}

func TestManyCallsShareFewConnections(t *testing.T) {
	t.Parallel()
	const calls = 300
	var arrived, ended sync.WaitGroup
	arrived.Add(calls)
	client, cables := connect(t, func(http.ResponseWriter, *http.Request) {
		arrived.Done()
		arrived.Wait()
	})
	for range calls {
		ended.Go(func() {
			if _, err := post(t.Context(), client, "/", nil); err != nil {
				t.Error(err)
				arrived.Done()
			}
		})
	}
	ended.Wait()
	if got := cables[0].Accepted(); got > 8 {
		t.Errorf("%d calls took %d connections", calls, got)
	}
}

func TestSetAddrs(t *testing.T) {
	t.Parallel()
	client, cables := connect(t, say("a"), say("b"))
	awaitServer(t, client, "a")
	client.SetAddrs([]string{cables[1].Addr, cables[0].Addr})
	wantServer(t, client, "a")
	client.SetAddrs([]string{cables[1].Addr})
	wantServer(t, client, "b")
}
