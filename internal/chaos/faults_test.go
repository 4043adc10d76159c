package chaos

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
)

// fault is one thing that goes wrong, until fleet.heal.
type fault struct {
	name   string
	inject func(scene)
	// fatal means that it leaves no quorum. Under any other fault, writes must go on.
	fatal bool
}

// scene is a fleet, with the parts that its members play in one fault.
type scene struct {
	*fleet
	leader *server
	// followers are in random order.
	followers []*server
	node      *simulatedNode
	// alone means that no other fault is in force, so that this one can wait to see its effect.
	alone bool
}

func (f *fleet) cast(leader *server, random *rand.Rand, alone bool) scene {
	// Shuffling all of them draws the same numbers from the seed, whichever leads.
	servers := without(f.servers)
	random.Shuffle(len(servers), func(i, j int) { servers[i], servers[j] = servers[j], servers[i] })
	return scene{f, leader, without(servers, leader), f.nodes[random.IntN(len(f.nodes))], alone}
}

var faults = []fault{
	{name: "the leader is killed", inject: func(s scene) { s.leader.kill() }},
	{name: "the leader is killed, and every node agent restarts", inject: func(s scene) {
		s.leader.kill()
		for _, n := range s.nodes {
			n.signal(restartSignal)
		}
	}},
	{name: "every server is killed", fatal: true, inject: func(s scene) {
		for _, server := range s.servers {
			server.kill()
		}
	}},
	{name: "the leader gets SIGSTOP", inject: func(s scene) { s.leader.signal(syscall.SIGSTOP) }},
	{name: "the leader, a minority and a node are parted from the rest", inject: func(s scene) {
		minority := append(machinesOf(s.followers[:len(s.servers)/2-1]), s.leader.machine, s.node.machine)
		for _, m := range minority {
			s.cut(m, without(s.machines, minority...)...)
		}
	}},
	{name: "the leader is parted from one follower", inject: func(s scene) { s.cut(s.leader.machine, s.followers[0].machine) }},
	{name: "the leader sends to its peers but hears none", inject: func(s scene) {
		for _, follower := range s.followers {
			s.dropPackets(follower.machine, s.leader.machine)
		}
	}},
	{name: "the leader can be called by its peers but cannot call them", inject: func(s scene) {
		for _, follower := range s.followers {
			s.dropCalls(s.leader.machine, follower.machine)
		}
	}},
	{name: "a node hears nothing for longer than its lease", inject: func(s scene) {
		for _, server := range s.servers {
			s.dropPackets(server.machine, s.node.machine)
		}
		leases := s.events.where(func(event simnode.Event) bool { return event.Kind == simnode.Leased && event.Node == s.node.name })
		until(s.t, "the lease has ended", func() bool { return host.Uptime() > leases[len(leases)-1].Until })
	}},
	{name: "the leader's disk is full", inject: func(s scene) { s.leader.fillDisk(s.alone) }},
	{name: "a follower's disk is full", inject: func(s scene) { s.followers[0].fillDisk(s.alone) }},
}

// fallBehind takes too long for the short run.
var fallBehind = fault{name: "a follower misses more than the log keeps", inject: func(s scene) {
	const installed = "Installed remote snapshot"
	follower := s.followers[0]
	follower.kill()
	s.addPool(newPool("filler/public", "public", 1))
	filler := &pb.StopSessionRequest{Id: s.create(&pb.SessionSpec{Pool: "filler/public"})}
	var missed uint64
	for _, member := range get(s.Servers.ListServers(s.t.Context(), &pb.ListServersRequest{}))(s.t).GetServers() {
		missed = max(missed, member.GetAppliedIndex())
	}
	for _, server := range without(s.servers, follower) {
		for written := 0; server.compactedUpTo() <= missed; written += 100 {
			if written > 200_000 {
				s.t.Fatalf("%s does not compact its log", server)
			}
			for range 100 { // Each is an entry, though it changes nothing.
				get(s.Sessions.StopSession(s.t.Context(), filler))(s.t)
			}
		}
	}
	installs := follower.timesLogged(installed)
	follower.start()
	until(s.t, follower.name+" installs a snapshot", func() bool { return follower.timesLogged(installed) > installs })
}}

var compaction = regexp.MustCompile(`"to":"(\d+)".*"compacting logs"`)

func (s *server) compactedUpTo() (index uint64) {
	for _, match := range compaction.FindAllSubmatch(must(os.ReadFile(s.logPath)), -1) {
		index = must(strconv.ParseUint(string(match[1]), 10, 64))
	}
	return index
}

func (s *server) ballast() string { return filepath.Join(s.disk, "ballast") }

// fillDisk can wait until the server has noticed: its log has free pages to use up first.
func (s *server) fillDisk(await bool) {
	complaints := s.timesLogged(syscall.ENOSPC.Error())
	s.mayEnd.Store(true) // Stopping is a fair answer to a full disk.
	file := must(os.OpenFile(s.ballast(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))
	defer file.Close()
	var err error
	for block := make([]byte, 1<<20); err == nil; {
		_, err = file.Write(block)
	}
	if !errors.Is(err, syscall.ENOSPC) {
		s.t.Fatal(err)
	}
	if await {
		until(s.t, s.name+" logs that its disk is full", func() bool { return s.timesLogged(syscall.ENOSPC.Error()) > complaints })
	}
}

// freeDisk also ends the server, which may be about to end for a write that has already failed.
func (s *server) freeDisk() {
	if err := os.Remove(s.ballast()); !errors.Is(err, os.ErrNotExist) {
		check(s.t, err)
		s.kill()
	}
}
