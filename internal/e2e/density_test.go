package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// rememberer keeps a random word, and each word that it is told, only in its shell's memory.
const rememberer = `mkfifo /tmp/ask /tmp/answer; words=$(cat /proc/sys/kernel/random/uuid); echo $words
while read word </tmp/ask; do words="$words $word"; echo $words >/tmp/answer; done`

// spinInBackground keeps a session from parking.
const spinInBackground = "while :; do :; done >/dev/null 2>&1 &"

func (f *fleet) tell(id, word string) (remembered string) {
	f.t.Helper()
	return strings.TrimSpace(f.exec(id, "until [ -p /tmp/answer ]; do sleep 1; done; echo "+word+" >/tmp/ask; cat /tmp/answer"))
}

func (f *fleet) firstWord(id string) (word string) {
	f.t.Helper()
	f.until(id+" has said its word", func() bool { word = strings.TrimSpace(f.ok("session", "logs", id)); return word != "" })
	return word
}

// applyBusybox gives the tenant demo a pool of busybox with these settings.
func (f *fleet) applyBusybox(name, settings string, destinations ...string) {
	f.t.Helper()
	f.ok("apply", "-f", f.write("pool.yaml", fmt.Sprintf(`
tenants: [{name: demo}]
destinations: [%s]
pools: [{name: %s, tenant: demo, sensitivity: internal, image: "builtin:busybox", disk: 32MiB, %s}]`, strings.Join(destinations, ", "), name, settings)))
}

// servePlain returns the address of an origin, and the destination "feed" that grants every GET on it.
func servePlain(t *testing.T, handler http.HandlerFunc) (address, destination string) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	t.Cleanup(server.CloseClientConnections)
	address = strings.Replace(server.Listener.Addr().String(), "127.0.0.1", "tickets.test", 1)
	return address, "{name: feed, tenant: demo, url: 'http://" + address + "', plain_http: true, private_ranges: [127.0.0.1], " +
		"owner: test, purpose: test, tools: [{name: read, method: GET, path: /*}]}"
}

// awaitWarm waits until a pool's only warm VM is ready, and is none of the former. To the host's helpers, it is a session.
func (f *fleet) awaitWarm(pool string, former ...*pb.Session) (warm *pb.Session) {
	f.t.Helper()
	testkit.Eventually(f.t, func() error {
		pools := decode(f, f.ok("pool", "warm", pool, "--json"), &pb.ListWarmPoolsResponse{}).GetPools()
		if len(pools) == 1 && len(pools[0].GetVms()) == 1 {
			vm := pools[0].GetVms()[0]
			warm = &pb.Session{Id: vm.GetId(), Node: vm.GetNode()}
			if vm.GetState() == api.WarmReady && !slices.ContainsFunc(former, func(s *pb.Session) bool { return s.GetId() == vm.GetId() }) {
				return nil
			}
		}
		if inLab() {
			time.Sleep(5 * time.Second) // Polling would take the CPU that the boot needs.
		}
		return fmt.Errorf("want one new warm VM that is ready, and got %v", pools)
	})
	return warm
}

func (f *fleet) wantKeptFrozen(session *pb.Session) {
	f.t.Helper()
	frozen, err := f.freezerOf(session.GetNode()).Ordered(f.vmOf(session))
	if check(f.t, err); !frozen {
		f.t.Fatalf("the cgroup of %s is thawed", session.GetId())
	}
}

func TestTwentyStrangersTakeTurnsOnTwoCores(t *testing.T) {
	t.Parallel()
	const sessions = 20
	f := startFleetOn(t, anyRuntime(t))
	f.applyBusybox("dense", "memory: 128MiB, park_after: 1s")
	sampler := f.freezerOf("node-1").SampleCores(t, 5*time.Millisecond)
	ids := strings.Fields(f.detach("demo/dense", rememberer, "--count", fmt.Sprint(sessions)))
	remembered := map[string]string{}
	for _, id := range ids {
		f.await(id, api.SessionParked)
		remembered[id] = f.firstWord(id)
	}
	node := f.node("node-1")
	if node.GetCores() != 2 || node.GetFreeCores() != 2 || node.GetParkedSessions() != sessions {
		t.Fatalf("the node is %v, want two free cores and %d parked sessions", node, sessions)
	}

	rounds := []string{"one"}
	if testkit.Long() {
		rounds = append(rounds, "two", "three")
	}
	for _, word := range rounds {
		for _, id := range ids {
			remembered[id] += " " + word
			equal(t, "what "+id+" remembers", f.tell(id, word), remembered[id])
		}
	}
	seen := sampler.Seen()
	t.Logf("%d samples, of which %d found both cores in use", seen.Taken, seen.TwoCores)
	if len(seen.Shared) > 0 {
		t.Errorf("%d samples found two VMs unfrozen on one core, the first of them %s", len(seen.Shared), seen.Shared[0])
	}
	if len(seen.Unfrozen) != sessions || seen.TwoCores < 5*sessions {
		t.Errorf("the sampler saw too little: %d VMs unfrozen, and both cores in use %d times", len(seen.Unfrozen), seen.TwoCores)
	}

	f.run("the sampler sees it when three are thawed behind the node's back", func(_ *testing.T, f *fleet) {
		f.until("it has seen two on one core", func() bool {
			for _, id := range ids[:3] {
				check(f.t, f.freezerOf("node-1").Thaw(f.vmOf(&pb.Session{Id: id, Node: "node-1"})))
			}
			return len(sampler.Seen().Shared) > len(seen.Shared)
		})
	})
}

func TestASessionThatWaitsOnASlowStreamIsNotParked(t *testing.T) {
	t.Parallel()
	f, events := startFleetOn(t, anyRuntime(t), originHosts...), make(chan string)
	address, feed := servePlain(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/events" {
			fmt.Fprintln(w, "answered")
			return
		}
		w.Header().Set("Content-Type", "text/event-stream")
		for event := "first"; event != ""; {
			fmt.Fprintf(w, "data: %s\n\n", event)
			_ = http.NewResponseController(w).Flush()
			select {
			case event = <-events:
			case <-r.Context().Done():
				return
			}
		}
	})
	f.applyBusybox("dense", "memory: 128MiB, park_after: 1s, tools: [feed/read]", feed)
	// Both clients keep their connections alive after the reply, as an agent's does.
	get := func(path string) string {
		return `(printf 'GET ` + path + ` HTTP/1.1\r\nHost: ` + address + `\r\n\r\n'; sleep 3600) | ` +
			"(nc " + strings.Replace(address, ":", " ", 1) + "; touch /tmp/closed)"
	}
	reader := f.start("", "run", "--pool", "demo/dense", "--", "sh", "-c", get("/events")+" >&2")
	control := f.detach("demo/dense", "sleep 3600")
	reader.awaitSaying("data: first")

	for _, event := range []string{"second", "third"} {
		f.exec(control, get("/once")+" >/tmp/"+event+" 2>&1 & until grep -q answered /tmp/"+event+"; do sleep 0.1; done")
		f.await(control, api.SessionParked)
		f.exec(control, "sleep 0.2; test ! -e /tmp/closed") // Parking has not closed its connection.
		f.await(control, api.SessionParked)
		equal(t, "parked sessions", f.node("node-1").GetParkedSessions(), 1)
		events <- event
		reader.awaitSaying("data: " + event)
	}
	if strings.Contains(reader.stderr.String(), "parked") {
		t.Errorf("it was parked while it waited: %s", &reader.stderr)
	}
	close(events)
	reader.awaitSaying("is parked; input, an exec or `bulkhead session wake")
	equal(t, "parked sessions", f.node("node-1").GetParkedSessions(), 2)
}

func TestParkedSessionsAndWarmVMsThroughTheirLives(t *testing.T) {
	t.Parallel()
	f := startFleetOn(t, runc(t))
	f.applyBusybox("dense", "memory: 128MiB, park_after: 1s, warm: 1")
	kept := f.await(f.detach("demo/dense", rememberer), api.SessionParked)
	graceful := f.await(f.detach("demo/dense", "trap 'echo bye; exit 9' TERM; sleep 3600 & wait"), api.SessionParked)
	warm := f.awaitWarm("demo/dense")

	f.run("after a kill the agent keeps what is parked, and replaces what was warm", func(t *testing.T, f *fleet) {
		vmm, word := f.vmm(warm), f.firstWord(kept.GetId())
		f.kill("node-1")
		f.restart("node-1")
		f.until("the session answers", func() bool { return f.start("", "session", "wake", kept.GetId()).cmd.Wait() == nil })
		equal(t, "what it remembers", f.tell(kept.GetId(), "again"), word+" again")
		f.wantKeptFrozen(graceful)
		warm = f.awaitWarm("demo/dense", warm)
		equal(t, "the former warm VM lives", alive(vmm), false)
	})

	f.run("a revoke of a parked session lets nothing run, and leaves nothing", func(t *testing.T, f *fleet) {
		session := f.await(f.detach("demo/dense", "trap 'echo ran' TERM; sleep 3600 & wait"), api.SessionParked)
		vm, processes := f.vmOf(session), f.processesOf(session)
		equal(t, "its VM", vm, f.vmOf(warm))
		f.stopScope("session", "revoke", session.GetId())
		if left := f.traces("node-1", vm); len(left) > 0 || slices.ContainsFunc(processes, alive) {
			t.Errorf("the revoke is confirmed, and the host still has %v, or one of the processes %v", left, processes)
		}
		equal(t, "its log", f.ok("session", "logs", session.GetId()), "")
	})

	f.run("a copy and a forwarded connection wake it, and whoever follows its log is told", func(t *testing.T, f *fleet) {
		id := kept.GetId()
		f.await(id, api.SessionParked)
		follower, forward := f.start("", "session", "logs", "-f", "--json", id), f.start("", "session", "forward", id, "0:8080")
		awaitParks := func(parks int) {
			f.until("it has parked again", func() bool { return strings.Count(follower.stdout.String(), `"parked"`) >= parks })
		}
		awaitParks(1)
		f.ok("session", "cp", f.write("note", "kept"), id+":/tmp/note")
		f.exec(id, "httpd -p 127.0.0.1:8080 -h /tmp")
		f.await(id, api.SessionParked)
		equal(t, "the page", forward.fetch("/note"), "kept")
		awaitParks(3)
		equal(t, "it is told of a wake", strings.Contains(follower.stdout.String(), `"running"`), true)
	})

	f.run("a graceful stop wakes a session for its grace", func(t *testing.T, f *fleet) {
		f.ok("session", "stop", graceful.GetId(), "--grace", "10m")
		equal(t, "exit code", f.session(graceful.GetId()).GetExitCode(), 9)
		equal(t, "its log", f.ok("session", "logs", graceful.GetId()), "bye\n")
	})

	f.run("a wake waits for a core, says why, and goes ahead of a new session", func(t *testing.T, f *fleet) {
		busy := strings.Fields(f.detach("demo/default", "sleep 3600", "--count", "2"))
		f.await(busy[0], api.SessionRunning)
		f.await(busy[1], api.SessionRunning)
		newcomer := f.detach("demo/default", "sleep 3600")
		waiting := f.start("", "session", "exec", kept.GetId(), "--", "echo", "woken")
		waiting.awaitSaying("is waiting: ")
		f.ok("session", "stop", busy[0], "--grace", "0s")
		equal(t, "stdout", waiting.exits(0).says("core").stdout.String(), "woken\n")
		f.await(newcomer, api.SessionRunning) // It never parks, so the exec came first.
		f.ok("session", "stop", busy[1], newcomer, kept.GetId(), "--grace", "0s")
	})

	// No process touches this memory, but the node has room for it only once.
	large := fmt.Sprintf("memory: %dMiB", f.node("node-1").GetMemoryMib()*2/3)
	f.run("a change of the pool replaces its warm VM", func(t *testing.T, f *fleet) {
		former := f.awaitWarm("demo/dense", warm)
		vmm := f.vmm(former)
		f.applyBusybox("dense", large+", warm: 1")
		warm = f.awaitWarm("demo/dense", former)
		equal(t, "the former VM lives", alive(vmm), false)
	})

	f.run("a warm VM gives way to a session that needs its memory", func(t *testing.T, f *fleet) {
		vmm := f.vmm(warm)
		f.applyBusybox("large", large)
		id := f.await(f.detach("demo/large", "sleep 3600"), api.SessionRunning).GetId()
		equal(t, "the warm VM lives", alive(vmm), false)
		f.until("the pool says what it lacks", func() bool { return strings.Contains(f.ok("pool", "warm", "demo/dense"), "memory") })
		f.ok("session", "stop", id, "--grace", "0s")
		f.awaitWarm("demo/dense", warm)
		f.ok("pool", "delete", "demo/dense", "--yes")
	})

	f.run("what is not frozen leaves the cores too", func(t *testing.T, f *fleet) { f.checkReservedCore(t) })
}

// checkReservedCore gives the node a core of its own, as it has outside `bulkhead dev`.
func (f *fleet) checkReservedCore(t *testing.T) {
	cpus := f.twoCores()
	reserved := &pb.Session{Node: "node-1"}
	for _, cpu := range f.topology.CPUs {
		if cpu.Core == cpus.List()[0] {
			reserved.Cpus = append(reserved.Cpus, uint32(cpu.ID))
		}
	}
	f.kill("node-1")
	command := f.commands["node-1"]
	command[slices.Index(command, "--reserved-cpus")+1] = cpusOf(reserved).String()
	f.restart("node-1")
	f.until("the node has one core for sessions", func() bool { return f.node("node-1").GetCores() == 1 })

	f.applyBusybox("aside", "memory: 256MiB, park_after: 2s")
	reserved.Id = f.await(f.detach("demo/aside", "sleep 3600"), api.SessionParked).GetId()
	f.wantOnItsCores(reserved)
	f.wantHelpers(reserved)

	f.exec(reserved.GetId(), spinInBackground)
	woken := f.session(reserved.GetId())
	equal(t, "its CPUs", cpusOf(woken).String(), cpus.Difference(cpusOf(reserved)).String())
	f.wantOnItsCores(woken)
}
