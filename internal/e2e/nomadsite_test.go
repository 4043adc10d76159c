package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/nomadtest"
)

const nomadDriver = "nomad-driver-bulkhead"

// nomadSite is a fleet of two nodes with a core each, and a Nomad client beside each node. Any
// internal pool fits node-1, and only acme's fit node-2. Each tenant has the namespace of its name.
type nomadSite struct {
	*fleet
	cluster *nomadtest.Cluster
	// clients are by the names of their Bulkhead nodes.
	clients map[string]*nomadtest.Agent
	// authors holds, for each namespace, a token that is good for its jobs and no others.
	authors map[string]string
}

// isolateWithNomad is nomadtest.Isolate, after a build that may need the network.
func isolateWithNomad(t *testing.T) bool {
	t.Helper()
	testkit.NeedCommand(t, "nomad")
	bulkheadBinary(t)
	if _, err := os.Stat(filepath.Join(binDir, nomadDriver)); err != nil {
		check(t, testkit.Build(binDir, nomadDriver, nil, daemonFlags()))
	}
	return nomadtest.Isolate(t, testkit.BinDirEnv+"="+binDir)
}

func startNomadSite(t *testing.T) *nomadSite {
	t.Helper()
	s := &nomadSite{cluster: nomadtest.Start(t), clients: map[string]*nomadtest.Agent{}, authors: map[string]string{}}
	s.fleet = startFleet(t, "--partition", "internal:shared", "--partition", "internal:acme",
		"--nomad-addr", s.cluster.Addr, "--nomad-token-file", s.cluster.ServerTokenFile())
	example := s.read(testkit.RepoPath(t, "examples", "fleet.yaml"))
	for _, tenant := range []string{"acme", "globex"} {
		s.cluster.AddNamespaces(tenant)
		s.authors[tenant] = s.cluster.NewToken(tenant, fmt.Sprintf(`namespace %q { policy = "write" }`, tenant))
		example = regexp.MustCompile(`(?m)^  - name: `+tenant+`\b.*\n`).ReplaceAllString(example, "${0}    nomad_namespaces: ["+tenant+"]\n")
	}
	s.ok("apply", "-f", s.write("fleet.yaml", example))
	for _, node := range []string{"node-1", "node-2"} {
		s.clients[node] = s.cluster.StartClient(nomadtest.Client{
			Name: node, Driver: "bulkhead", Plugin: filepath.Join(binDir, nomadDriver),
			Config: s.example("client.hcl", "/var/lib/bulkhead/node", filepath.Join(s.dir, node)),
		})
	}
	return s
}

func (s *nomadSite) step(name string, test func(*nomadSite)) {
	s.t.Helper()
	s.run(name, func(_ *testing.T, f *fleet) {
		inner := *s
		inner.fleet = f
		test(&inner)
	})
}

// example returns a file of deploy/nomad, with each old text replaced by the new one that follows it.
func (s *nomadSite) example(name string, edits ...string) string {
	s.t.Helper()
	text := s.read(testkit.RepoPath(s.t, "deploy", "nomad", name))
	for edit := range slices.Chunk(edits, 2) {
		if !strings.Contains(text, edit[0]) {
			s.t.Fatalf("deploy/nomad/%s does not have %q", name, edit[0])
		}
		text = strings.Replace(text, edit[0], edit[1], 1)
	}
	return text
}

// nomadCommand is Nomad's CLI, as the author of a namespace's jobs has it.
func (s *nomadSite) nomadCommand(namespace string, args ...string) *exec.Cmd {
	cmd := s.cluster.Command(args...)
	cmd.Env = append(cmd.Env, "NOMAD_NAMESPACE="+namespace, "NOMAD_TOKEN="+s.authors[namespace])
	return cmd
}

func (s *nomadSite) nomad(namespace, stdin string, args ...string) *call {
	s.t.Helper()
	c := &call{f: s.fleet, cmd: s.nomadCommand(namespace, args...)}
	c.cmd.Stdin, c.cmd.Stdout, c.cmd.Stderr = strings.NewReader(stdin), &c.stdout, &c.stderr
	check(s.t, c.cmd.Start())
	return c
}

// nomadJob is a job with one task, which is named "agent".
type nomadJob struct{ namespace, id string }

// runBatch submits the batch example under another name.
func (s *nomadSite) runBatch(namespace, id, pool string, edits ...string) nomadJob {
	s.t.Helper()
	job := s.example("batch.nomad.hcl", append(edits, `job "report"`, fmt.Sprintf("job %q", id))...)
	s.nomad(namespace, job, "job", "run", "-detach", "-var", "pool="+pool, "-").exits(0)
	return nomadJob{namespace, id}
}

func (s *nomadSite) stopJob(job nomadJob) {
	s.t.Helper()
	_, _, err := s.cluster.API.Jobs().Deregister(job.id, false, &nomad.WriteOptions{Namespace: job.namespace})
	check(s.t, err)
}

// allocs returns a job's allocations, oldest first.
func (s *nomadSite) allocs(job nomadJob) []*nomad.AllocationListStub {
	s.t.Helper()
	allocs, _, err := s.cluster.API.Jobs().Allocations(job.id, true, &nomad.QueryOptions{Namespace: job.namespace})
	check(s.t, err)
	slices.SortFunc(allocs, func(a, b *nomad.AllocationListStub) int { return int(a.CreateIndex) - int(b.CreateIndex) })
	return allocs
}

// awaitAlloc waits until a job's nth allocation, from 0, has a status and an event that says each of saying.
func (s *nomadSite) awaitAlloc(job nomadJob, n int, status string, saying ...string) (alloc *nomad.AllocationListStub) {
	s.t.Helper()
	testkit.Eventually(s.t, func() error {
		allocs := s.allocs(job)
		if len(allocs) <= n {
			return fmt.Errorf("job %s has %d allocations", job.id, len(allocs))
		}
		alloc = allocs[n]
		events := taskEvents(alloc)
		if alloc.ClientStatus == status && !slices.ContainsFunc(saying, func(part string) bool { return !strings.Contains(events, part) }) {
			return nil
		}
		err := fmt.Errorf("allocation %d of %s is %s, want %s and events that say %q:\n%s", n, job.id, alloc.ClientStatus, status, saying, events)
		if allocEnded(alloc) {
			s.t.Fatal(err)
		}
		return err
	})
	return alloc
}

func allocEnded(alloc *nomad.AllocationListStub) bool {
	return alloc.ClientStatus != nomad.AllocClientStatusPending && alloc.ClientStatus != nomad.AllocClientStatusRunning
}

func taskEvents(alloc *nomad.AllocationListStub) (events string) {
	if state := alloc.TaskStates["agent"]; state != nil {
		for _, event := range state.Events {
			events += event.Type + ": " + event.DisplayMessage + "\n"
		}
	}
	return events
}

// sessionsOf returns the sessions that a job has had, oldest first.
func (s *nomadSite) sessionsOf(job nomadJob) []*pb.Session {
	s.t.Helper()
	all := decode(s.fleet, s.ok("session", "list", "--json"), &pb.ListSessionsResponse{}).GetSessions()
	return slices.DeleteFunc(all, func(session *pb.Session) bool {
		return session.GetNomad().GetNamespace() != job.namespace || session.GetNomad().GetJob() != job.id
	})
}

func (s *nomadSite) logsOf(alloc *nomad.AllocationListStub, stream string) string {
	s.t.Helper()
	return s.nomad(alloc.Namespace, "", "alloc", "logs", "-"+stream, alloc.ID).exits(0).stdout.String()
}

// logFile reads a log as it is now, from the allocation's client and without the cost of the CLI.
func (s *nomadSite) logFile(alloc *nomad.AllocationListStub, stream string) string {
	s.t.Helper()
	var log buffer
	testkit.Eventually(s.t, func() error {
		file, err := s.cluster.API.AllocFS().Cat(&nomad.Allocation{ID: alloc.ID, NodeID: alloc.NodeID}, "alloc/logs/agent."+stream+".0", &nomad.QueryOptions{Namespace: alloc.Namespace})
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = log.data.ReadFrom(file)
		check(s.t, err)
		return nil
	})
	return log.String()
}

// awaitCountInNomad waits until Nomad's log has all that a counter has printed so far, and more.
func (s *nomadSite) awaitCountInNomad(alloc *nomad.AllocationListStub, session string) {
	s.t.Helper()
	past := "\n" + strconv.Itoa(s.count(session)+3) + "\n"
	s.until("Nomad's log counts on", func() bool { return strings.Contains(s.logFile(alloc, "stdout"), past) })
}

// relaysOf returns the processes that copy a session's output to Nomad.
func relaysOf(session string) []int {
	return slices.DeleteFunc(allProcesses(), func(pid int) bool {
		command := procFile(pid, "cmdline")
		return !strings.HasPrefix(command, nomadDriver+"\x00relay\x00") || !strings.HasSuffix(command, "\x00"+session+"\x00")
	})
}
