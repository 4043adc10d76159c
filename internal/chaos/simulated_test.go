package chaos

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
)

// simulatedNodeEnv holds a launch, and makes this binary a simulated node. Each is a process so that
// it can have a network namespace, and be cut off alone.
const simulatedNodeEnv = "BULKHEAD_CHAOS_NODE"

const (
	fidgetPeriod = 50 * time.Millisecond
	// restartSignal restarts a simulated node's agent, and calmSignal ends its parking and waking.
	restartSignal, calmSignal = syscall.SIGHUP, syscall.SIGUSR1
)

// nodeSpec is the test's own record of a node, which the checks use in place of the servers' word.
type nodeSpec struct {
	Name, Sensitivity, Tenancy string
	Topology                   simnode.Topology
}

type launch struct {
	nodeSpec
	Servers   []string
	CA        []byte
	JoinToken string
}

type simulatedNode struct {
	*daemon
	spec nodeSpec
}

// runSimulatedNode writes each event to standard output, as a line of JSON.
func runSimulatedNode(encoded string) error {
	var l launch
	if err := json.Unmarshal([]byte(encoded), &l); err != nil {
		return err
	}
	zerolog.TimeFieldFormat = time.RFC3339Nano
	ctx, events := context.Background(), json.NewEncoder(os.Stdout)
	node, err := simnode.Join(ctx, simnode.Config{
		Name: l.Name, Servers: l.Servers, Root: must(pki.ParseCertificates(l.CA))[0], JoinToken: l.JoinToken, Topology: l.Topology,
		Log: zerolog.New(os.Stderr).With().Timestamp().Logger(),
		Observe: func(event simnode.Event) {
			if err := events.Encode(event); err != nil {
				panic(err)
			}
		},
	})
	if err != nil {
		return err
	}
	fidgeting, calm := signal.NotifyContext(ctx, calmSignal)
	defer calm()
	go node.Fidget(fidgeting, fidgetPeriod)
	restarts := make(chan os.Signal, 1)
	signal.Notify(restarts, restartSignal)
	for err == nil {
		agent, restart := context.WithCancel(ctx)
		go func() {
			<-restarts
			restart()
		}()
		err = node.Run(agent)
	}
	return err
}

// addNodes spreads the nodes over the servers, and waits until all are ready.
func (f *fleet) addNodes(specs ...nodeSpec) {
	for i, spec := range specs {
		n := &simulatedNode{newDaemon(f.t, f.addMachine(spec.Name), spec.Name, must(os.Executable())), spec}
		token := f.joinToken(&pb.Partition{Sensitivity: spec.Sensitivity, Tenancy: spec.Tenancy})
		encoded := must(json.Marshal(launch{spec, addrsOf(f.startingAt(f.servers[i%len(f.servers)])), f.ca, token}))
		n.env, n.stdout = []string{simulatedNodeEnv + "=" + string(encoded)}, &eventWriter{log: &f.events}
		n.start()
		f.nodes = append(f.nodes, n)
	}
	for _, spec := range specs {
		f.awaitNode(spec.Name)
	}
}

// serverOf returns a server that the node is connected to, by the kernel's table of its sockets.
func (f *fleet) serverOf(n *simulatedNode) (found *server) {
	until(f.t, n.name+" is connected", func() bool {
		sockets := procFile(n.cmd.Process.Pid, "net/tcp")
		for _, s := range f.servers {
			const established = 1
			if ip := s.ip.As4(); strings.Contains(sockets, fmt.Sprintf("%02X%02X%02X%02X:%04X %02X", ip[3], ip[2], ip[1], ip[0], port, established)) {
				found = s
			}
		}
		return found != nil
	})
	return found
}

// eventLog has each node's events in the order in which they happened.
type eventLog struct {
	mu     sync.Mutex
	events []simnode.Event
}

func (l *eventLog) all() []simnode.Event { return l.where(func(simnode.Event) bool { return true }) }

func (l *eventLog) where(matches func(simnode.Event) bool) []simnode.Event {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.events), func(event simnode.Event) bool { return !matches(event) })
}

// leasesAskedAfter returns the leases that a node took up, and had asked for after a moment.
func (l *eventLog) leasesAskedAfter(moment time.Duration, n *simulatedNode, lease time.Duration) []simnode.Event {
	return l.where(func(event simnode.Event) bool {
		return event.Kind == simnode.Leased && event.Node == n.name && event.Until-lease > moment
	})
}

// eventWriter takes one node's output.
type eventWriter struct {
	log     *eventLog
	partial []byte
}

func (w *eventWriter) Write(data []byte) (int, error) {
	w.log.mu.Lock()
	defer w.log.mu.Unlock()
	for w.partial = append(w.partial, data...); ; {
		line, rest, whole := bytes.Cut(w.partial, []byte("\n"))
		if !whole {
			return len(data), nil
		}
		var event simnode.Event
		if err := json.Unmarshal(line, &event); err != nil {
			return 0, err
		}
		w.log.events, w.partial = append(w.log.events, event), rest
	}
}
