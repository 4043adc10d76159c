package e2e

import (
	"io"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// Edits of the example jobs.
const (
	inGroup = `group "agent" {`
	inTask  = `driver = "bulkhead"`
)

// nomadSecret is the value of a Nomad variable that a job asks for.
const nomadSecret = "kept-by-nomad-alone"

// anyNode lifts the constraint that keeps a job off full nodes.
var anyNode = []string{`value     = "1"`, `value     = "0"`}

func TestNomadRunsJobsAsSessions(t *testing.T) {
	if !isolateWithNomad(t) {
		return
	}
	s := startNomadSite(t)
	s.step("a job gets no other tenant's pool, no secret of Nomad's, and no stanza that cannot be honoured", refuseJobs)
	s.step("a job on the wrong partition ends up on the right one", rescheduleJob)
	s.step("a task is restarted after a pause and when asked to, but not after a revoke", restartTask)

	var job nomadJob
	var alloc *nomad.AllocationListStub
	var session *pb.Session
	s.step("a dispatch runs in a VM, with logs, exec, signals and stats", func(s *nomadSite) {
		job, alloc, session = dispatchCounter(s)
		execInTask(s, alloc, session)
		s.nomad("acme", "", "alloc", "signal", "-s", "SIGUSR1", alloc.ID).exits(0)
		s.until("the task has had its signal", func() bool { return strings.Contains(s.logFile(alloc, "stderr"), "got USR1\n") })
		wantStats(s, alloc)
		wantNoSecretsKept(s)
	})
	s.step("the session outlives the plugin and the agent, and its log and exit code reach Nomad", func(s *nomadSite) {
		killPluginAndAgent(s, alloc, session)
		s.nomad("acme", "", "alloc", "signal", "-s", "SIGUSR2", alloc.ID).exits(0)
		ended := s.awaitAlloc(job, 0, nomad.AllocClientStatusFailed, "Terminated: Exit Code: 7")
		equal(s.t, "restarts", ended.TaskStates["agent"].Restarts, 0)
		s.count(session.GetId())
		equal(s.t, "Nomad's log", s.logsOf(alloc, "stdout"), s.ok("session", "logs", session.GetId()))
		equal(s.t, "relays left", len(relaysOf(session.GetId())), 0)
	})
	// The job has failed, and so Nomad runs it again.
	s.step("a task and a native session keep apart, and are paused and revoked together", func(s *nomadSite) { stopBoth(s, job) })
}

func refuseJobs(s *nomadSite) {
	foreign := []string{`namespace "globex" run as tenant globex, and cannot use pool acme/support`}
	network := inGroup + `
    network {
      port "http" {}
      dns { searches = ["example.test"] }
    }`
	stanzas := []string{inGroup, network, inTask, inTask + "\nuser = \"nobody\"", "cpu    = 100", "cores = 1"}
	_, _, err := s.cluster.API.Variables().Create(&nomad.Variable{Path: "nomad/jobs/secretive", Items: nomad.VariableItems{"key": nomadSecret}}, &nomad.WriteOptions{Namespace: "acme"})
	check(s.t, err)
	secrets := []string{`"open tickets"`, `"${secret.db.key}"`, "$TOPIC", `{{ with nomadVar "nomad/jobs/secretive" }}{{ .key }}{{ end }}`, inTask, inTask + `
      secret "db" {
        provider = "nomad"
        path     = "nomad/jobs/secretive"
      }`}
	for job, why := range map[nomadJob][]string{
		s.runBatch("globex", "foreign", "acme/support"):                                                    foreign,
		s.runBatch("globex", "posing", "acme/support", "TOPIC = ", "NOMAD_NAMESPACE = \"acme\"\nTOPIC = "): foreign,
		s.runBatch("acme", "serving", "acme/support", stanzas...):                                          {"cannot honour user:", "Nor cores:", "Nor port:", "Nor dns:"},
		s.runBatch("acme", "secretive", "acme/support", secrets...):                                        {`the secret block "db"`, "that calls nomadVar"},
	} {
		s.awaitAlloc(job, 0, nomad.AllocClientStatusFailed, why...)
		s.stopJob(job)
		equal(s.t, "sessions of "+job.id, len(s.sessionsOf(job)), 0)
	}
}

// rescheduleJob's command may well end before its output has been asked for.
func rescheduleJob(s *nomadSite) {
	job := s.runBatch("globex", "report", "globex/research", inGroup, inGroup+`
    affinity {
      attribute = "${attr.driver.bulkhead.tenancy}"
      value     = "acme"
    }`)
	equal(s.t, "the first node", s.awaitAlloc(job, 0, nomad.AllocClientStatusFailed, "Bulkhead refused the task", "tenan").NodeName, "node-2")
	alloc := s.awaitAlloc(job, 1, nomad.AllocClientStatusComplete, "Terminated: Exit Code: 0")
	sessions := s.sessionsOf(job)
	if len(sessions) != 1 || sessions[0].GetNode() != "node-1" || alloc.NodeName != "node-1" {
		s.t.Fatalf("the job ran on %s as %v, want one session on node-1", alloc.NodeName, sessions)
	}
	equal(s.t, "stdout", s.logFile(alloc, "stdout"), "A report on open tickets, from session "+sessions[0].GetId()+"\n")
	if kernel := s.logFile(alloc, "stderr"); !strings.HasPrefix(kernel, "Its kernel is ") || strings.Contains(kernel, s.read("/proc/sys/kernel/osrelease")) {
		s.t.Errorf("stderr is %q, want a kernel that is not the host's", kernel)
	}
}

func restartTask(s *nomadSite) {
	s.stopScope("pool", "pause", "acme/support")
	job := s.runBatch("acme", "patient", "acme/support", "attempts = 0", "attempts = 1000\ndelay = \"1s\"",
		`echo "Its kernel is $(uname -r)" >&2`, `trap "echo interrupted; exit 9" INT; echo waiting; while :; do sleep 0.2; done`,
		inTask, inTask+`
      kill_signal  = "SIGINT"
      kill_timeout = "30s"
      template {
        destination = "local/setting"
        data        = "{{ range nomadVarList }}{{ .Path }}{{ end }}"
        splay       = "0s"
        change_mode = "script"
        change_script {
          command = "sh"
          args    = ["-c", "exit 6"]
          timeout = "2m"
        }
        wait {
          min = "0s"
          max = "1s"
        }
      }`)
	alloc := s.awaitAlloc(job, 0, nomad.AllocClientStatusPending, "Bulkhead refused the task", "Restarting: ")
	s.stopScope("pool", "resume", "acme/support")
	s.awaitAlloc(job, 0, nomad.AllocClientStatusRunning)
	s.until("the task waits", func() bool { return strings.Contains(s.logFile(alloc, "stdout"), "waiting\n") })

	// A change_script is the one caller of ExecTask that needs no Consul.
	_, _, err := s.cluster.API.Variables().Create(&nomad.Variable{Path: "nomad/jobs/patient", Items: nomad.VariableItems{"a": "b"}}, &nomad.WriteOptions{Namespace: "acme"})
	check(s.t, err)
	s.awaitAlloc(job, 0, nomad.AllocClientStatusRunning, "exited with code: 6")

	s.nomad("acme", "", "alloc", "restart", alloc.ID).exits(0)
	s.until("the log has the end of one session and the start of the next", func() bool {
		return strings.Contains(s.logFile(alloc, "stdout"), "waiting\ninterrupted\nA report")
	})
	sessions := s.sessionsOf(job)
	equal(s.t, "the first session's exit code", sessions[0].GetExitCode(), 9)
	s.stopScope("session", "revoke", sessions[1].GetId())
	s.awaitAlloc(job, 0, nomad.AllocClientStatusFailed, "Exit Code: 137", "was revoked, so the task is not restarted")
	s.stopJob(job)
}

func dispatchCounter(s *nomadSite) (nomadJob, *nomad.AllocationListStub, *pb.Session) {
	// The shell would report each sleep that a signal to its group ends.
	agent := `exec 3>&2 2>/dev/null; trap "echo got USR1 >&3" USR1; trap "exit 7" USR2; ` + counter
	// With the task's default identity exposed too, there is a token to keep out of the guest.
	parent := s.example("dispatch.nomad.hcl", inTask, inTask+"\nidentity {\nenv = true\nfile = true\n}")
	s.nomad("acme", parent, "job", "run", "-var", "agent="+agent, "-").exits(0)
	dispatched := s.nomad("acme", "Draft a reply\n", "job", "dispatch", "-detach", "-meta", "ticket=41", "-meta", "user=customer-7", "ticket", "-").exits(0)
	job := nomadJob{"acme", regexp.MustCompile(`ticket/dispatch-\S+`).FindString(dispatched.stdout.String())}

	alloc := s.awaitAlloc(job, 0, nomad.AllocClientStatusRunning, "with isolation "+s.isolation)
	session := s.sessionsOf(job)[0]
	equal(s.t, "node", session.GetNode(), alloc.NodeName)
	equal(s.t, "user", session.GetUser(), "customer-7")
	equal(s.t, "param", session.GetParams()["ticket"], "41")
	s.awaitCountInNomad(alloc, session.GetId())
	return job, alloc, session
}

func execInTask(s *nomadSite, alloc *nomad.AllocationListStub, session *pb.Session) {
	const script = `hostname; cat - /local/prompt.txt; ls -d /secrets /alloc; env; exit 3`
	inside := s.nomad("acme", "typed\n", "alloc", "exec", alloc.ID, "sh", "-c", script).exits(3).says("/secrets: No such file").says("/alloc: No such file").stdout.String()
	if !strings.HasPrefix(inside, session.GetId()+"\ntyped\nDraft a reply\n") || !strings.Contains(inside, "NOMAD_META_ticket=41\n") {
		s.t.Errorf("the guest lacks its input, its payload or its environment:\n%s", inside)
	}
	if leak := regexp.MustCompile(`NOMAD_TOKEN|eyJ|api\.sock`).FindString(inside); leak != "" {
		s.t.Errorf("the guest has %s:\n%s", leak, inside)
	}

	var shown buffer
	cmd := s.nomadCommand("acme", "alloc", "exec", "-t", alloc.ID, "sh", "-c",
		`for size in "31 97" "40 120"; do until [ "$(stty size)" = "$size" ]; do sleep 0.2; done; echo "is $size"; done; read word; echo "read $word"`)
	terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 31, Cols: 97})
	check(s.t, err)
	defer terminal.Close()
	go io.Copy(&shown, terminal) //nolint:errcheck // it ends when the terminal is closed
	shows := func(text string) {
		s.until("the terminal shows "+text, func() bool { return strings.Contains(shown.String(), text+"\r") })
	}
	shows("is 31 97")
	check(s.t, pty.Setsize(terminal, &pty.Winsize{Rows: 40, Cols: 120}))
	shows("is 40 120")
	_, err = terminal.WriteString("this\r")
	check(s.t, err)
	shows("read this")
	check(s.t, cmd.Wait())
}

func wantStats(s *nomadSite, alloc *nomad.AllocationListStub) {
	s.until("Nomad has the VM's CPU and memory use", func() bool {
		stats, err := s.cluster.API.Allocations().Stats(&nomad.Allocation{ID: alloc.ID}, &nomad.QueryOptions{Namespace: alloc.Namespace})
		check(s.t, err)
		usage := stats.ResourceUsage
		return usage.CpuStats.Percent > 0 && usage.CpuStats.TotalTicks > 0 && usage.MemoryStats.Usage > 16<<20
	})
	if status := s.nomad("acme", "", "alloc", "status", "-stats", alloc.ID).exits(0).stdout.String(); !regexp.MustCompile(`Cache +RSS +Usage\n.* MiB`).MatchString(status) {
		s.t.Errorf("the allocation's status has no memory statistics:\n%s", status)
	}
}

// wantNoSecretsKept reads the server's log, where the payload shows that a spec can be found.
func wantNoSecretsKept(s *nomadSite) {
	log := s.read(filepath.Join(s.dir, "server-1", "raft.db"))
	for text, kept := range map[string]bool{
		"Draft a reply": true, nomadSecret: false, "eyJhbGciOiJSUzI1Ni": false, "NOMAD_TOKEN": false, s.authors["acme"]: false,
	} {
		equal(s.t, "the log has "+text, strings.Contains(log, text), kept)
	}
}

func killPluginAndAgent(s *nomadSite, alloc *nomad.AllocationListStub, session *pb.Session) {
	client, vmm := s.clients[session.GetNode()], s.vmm(session)
	killPlugin := func() {
		plugins := client.PluginPIDs()
		if len(plugins) != 1 {
			s.t.Fatalf("the agent has the plugins %v, want one", plugins)
		}
		check(s.t, syscall.Kill(plugins[0], syscall.SIGKILL))
		s.until("the plugin has ended", func() bool { return !alive(plugins[0]) })
	}
	killPlugin()
	s.until("Nomad has launched another plugin", func() bool { return len(client.PluginPIDs()) == 1 })
	s.awaitCountInNomad(alloc, session.GetId())

	// The new agent must take up the plugin that it finds.
	client.Kill()
	s.awaitCounting(session.GetId())
	client.Restart()
	s.awaitCountInNomad(alloc, session.GetId())

	// And now there is none to find.
	client.Kill()
	killPlugin()
	s.awaitCounting(session.GetId())
	client.Restart()
	s.awaitCountInNomad(alloc, session.GetId())
	equal(s.t, "the VMM", s.vmm(session), vmm)
	equal(s.t, "relays", len(relaysOf(session.GetId())), 1)
}

func stopBoth(s *nomadSite, job nomadJob) {
	alloc := s.awaitAlloc(job, 1, nomad.AllocClientStatusRunning)
	native := s.await(s.detach("acme/support", counter), api.SessionRunning)
	task := s.await(s.sessionsOf(job)[1].GetId(), api.SessionRunning)
	s.wantApart(task, native)

	// Neither scheduler can put a stranger on the core that the other has given out.
	waiting := s.detach("acme/support", counter, "--node", task.GetNode())
	s.awaitObstacle(waiting, "cores")
	s.ok("session", "stop", waiting)
	crowding := s.runBatch("acme", "crowding", "acme/support", append(anyNode, inGroup, inGroup+`
    constraint {
      attribute = "${attr.driver.bulkhead.node}"
      value     = "`+native.GetNode()+`"
    }`)...)
	s.awaitAlloc(crowding, 0, nomad.AllocClientStatusFailed, "Bulkhead refused the task", "core")
	s.stopJob(crowding)

	s.stopScope("pool", "pause", "acme/support")
	s.wantFrozen(task, native)
	s.awaitAlloc(job, 1, nomad.AllocClientStatusRunning, "Bulkhead paused session "+task.GetId())
	s.stopScope("pool", "resume", "acme/support")
	s.awaitCountInNomad(alloc, task.GetId())
	resumed := s.awaitAlloc(job, 1, nomad.AllocClientStatusRunning, "Bulkhead resumed session "+task.GetId())
	equal(s.t, "restarts", resumed.TaskStates["agent"].Restarts, 0)

	s.stopScope("pool", "revoke", "acme/support")
	s.until("the job is stopped, with nothing left to run", func() bool {
		info, _, err := s.cluster.API.Jobs().Info(job.id, &nomad.QueryOptions{Namespace: job.namespace})
		check(s.t, err)
		return *info.Stop && *info.Status == "dead" && !slices.ContainsFunc(s.allocs(job), func(a *nomad.AllocationListStub) bool { return !allocEnded(a) })
	})
	if resume := s.ok("pool", "resume", "acme/support"); !strings.Contains(resume, job.id) {
		s.t.Errorf("the resume does not name job %s:\n%s", job.id, resume)
	}
	equal(s.t, "the job's sessions", len(s.sessionsOf(job)), 2)
	for _, session := range []*pb.Session{task, native} {
		s.await(session.GetId(), api.SessionRevoked)
		s.wantNoVMs(session.GetNode())
	}
}
