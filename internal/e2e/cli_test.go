package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"sync"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// counter prints 1, 2, 3 and so on. In the lab, ten sleeps a second would take a whole CPU.
var counter = `while :; do echo $((n += 1)); sleep ` + map[bool]string{false: "0.1", true: "1"}[inLab()] + `; done`

// call is one run of the CLI.
type call struct {
	f              *fleet
	cmd            *exec.Cmd
	stdout, stderr buffer
}

type buffer struct {
	mu   sync.Mutex
	data bytes.Buffer
}

func (b *buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.Write(p)
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.String()
}

func (f *fleet) start(stdin string, args ...string) *call {
	f.t.Helper()
	c := &call{f: f, cmd: f.command(f.t.Context(), args...)}
	c.cmd.Stdout, c.cmd.Stderr = &c.stdout, &c.stderr
	if stdin != "" {
		c.cmd.Stdin = strings.NewReader(stdin)
	}
	check(f.t, c.cmd.Start())
	return c
}

// exits waits for the CLI to end with this code.
func (c *call) exits(code int) *call {
	c.f.t.Helper()
	err := c.cmd.Wait()
	if _, exited := errors.AsType[*exec.ExitError](err); !exited {
		check(c.f.t, err)
	}
	if got := c.cmd.ProcessState.ExitCode(); got != code {
		c.f.t.Fatalf("%q exited %d, want %d\nstdout: %.2000s\nstderr: %s", c.cmd.Args[1:], got, code, &c.stdout, &c.stderr)
	}
	return c
}

func (c *call) says(part string) *call {
	c.f.t.Helper()
	if !strings.Contains(c.stderr.String(), part) {
		c.f.t.Errorf("%q did not say %q, but: %s", c.cmd.Args[1:], part, &c.stderr)
	}
	return c
}

func (c *call) awaitSaying(part string) {
	c.f.t.Helper()
	c.f.until(fmt.Sprintf("%q says %q", c.cmd.Args[1:], part), func() bool { return strings.Contains(c.stderr.String(), part) })
}

func (f *fleet) ok(args ...string) string {
	f.t.Helper()
	return f.start("", args...).exits(0).stdout.String()
}

func (f *fleet) refused(saying string, args ...string) {
	f.t.Helper()
	code := 1
	if args[0] == "run" || len(args) > 1 && args[1] == "exec" {
		code = 125
	}
	f.start("", args...).exits(code).says(saying)
}

func decode[M proto.Message](f *fleet, output string, message M) M {
	f.t.Helper()
	check(f.t, protojson.Unmarshal([]byte(output), message))
	return message
}

func (f *fleet) detach(pool, script string, flags ...string) (id string) {
	f.t.Helper()
	return strings.TrimSpace(f.ok(append(append([]string{"run", "-d", "--pool", pool}, flags...), "--", "sh", "-c", script)...))
}

func (f *fleet) exec(id, script string) string {
	f.t.Helper()
	return f.ok("session", "exec", id, "--", "sh", "-c", script)
}

func (f *fleet) session(id string) *pb.Session {
	f.t.Helper()
	return decode(f, f.ok("session", "show", id, "--json"), &pb.Session{})
}

func (f *fleet) node(name string) *pb.Node {
	f.t.Helper()
	return decode(f, f.ok("node", "show", name, "--json"), &pb.Node{})
}

func (f *fleet) awaitNode(name, state string) {
	f.t.Helper()
	f.until(name+" is "+state, func() bool { return f.node(name).GetState() == state })
}

func (f *fleet) await(id, state string) (session *pb.Session) {
	f.t.Helper()
	if state == api.SessionRunning || state == api.SessionParked {
		// Polling would take the CPU that the boot needs.
		f.ok("session", "wait", id, "--for", api.SessionRunning, "--timeout", "15m")
	}
	testkit.Eventually(f.t, func() error {
		if session = f.session(id); session.GetState() == state {
			return nil
		}
		err := fmt.Errorf("session %s is %s (%s), want %s", id, session.GetState(), session.GetReason(), state)
		if api.Ended(session.GetState()) {
			f.t.Fatal(err)
		}
		return err
	})
	return session
}

// obstacles returns how many nodes each rule keeps a session from.
func (f *fleet) obstacles(id string) map[string]uint32 {
	f.t.Helper()
	nodes := map[string]uint32{}
	for _, obstacle := range decode(f, f.ok("session", "explain", id, "--json"), &pb.Explanation{}).GetObstacles() {
		nodes[obstacle.GetRule()] = obstacle.GetNodes()
	}
	return nodes
}

func (f *fleet) awaitObstacle(id, rule string) {
	f.t.Helper()
	f.until(id+" waits because of "+rule, func() bool { return f.obstacles(id)[rule] > 0 })
}

// stopScope pauses, resumes or revokes, and expects every node to confirm.
func (f *fleet) stopScope(scope, verb string, name ...string) *pb.Receipt {
	f.t.Helper()
	return decode(f, f.ok(append([]string{scope, verb, "--yes", "--json"}, name...)...), &pb.Receipt{})
}

// count returns how far a counter has got, and checks that its log has every number once.
func (f *fleet) count(id string) int {
	f.t.Helper()
	log := f.ok("session", "logs", id)
	numbers := strings.Fields(log[:strings.LastIndex(log, "\n")+1])
	for i, number := range numbers {
		if number != strconv.Itoa(i+1) {
			f.t.Fatalf("line %d of the log of %s is %q", i+1, id, number)
		}
	}
	return len(numbers)
}

func (f *fleet) awaitCounting(id string) {
	f.t.Helper()
	from := f.count(id)
	f.until(id+" counts on", func() bool { return f.count(id) > from+2 })
}
