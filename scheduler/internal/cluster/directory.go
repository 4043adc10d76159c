package cluster

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
)

const (
	surveyPeriod  = time.Second
	statusTimeout = 2 * time.Second
	maxReplyBytes = 1 << 20
)

// directory knows where the other servers are, even when the log does not: it asks at every address
// that it has heard of who is there, and each question says where the asker is.
type directory struct {
	config Config

	mu sync.Mutex
	// found has, for each id, the address at which it last answered, and claimed the one it last gave.
	found, claimed map[string]string
	// latest has the answers to the latest survey. It is replaced, never changed.
	latest map[string]*wire.StatusResponse
	lines  map[string]*transport.Line // by address
}

func newDirectory(config Config) *directory {
	return &directory{config: config, found: map[string]string{}, claimed: map[string]string{}, lines: map[string]*transport.Line{}}
}

func (d *directory) addressOf(member raftstore.Member) string {
	d.mu.Lock()
	defer d.mu.Unlock()
	if claimed := d.claimed[member.ID]; claimed != "" && d.latest[member.ID] == nil {
		return claimed
	}
	if found := d.found[member.ID]; found != "" {
		return found
	}
	return member.Address
}

// advertised is where a member last said that it is, or else where it joined.
func (d *directory) advertised(member raftstore.Member) string {
	if member.ID == d.config.Self.ID {
		return d.config.Self.Address
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return cmp.Or(d.claimed[member.ID], member.Address)
}

func (d *directory) hear(id, address string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.claimed[id] = address
}

// answers returns what the latest survey did.
func (d *directory) answers() map[string]*wire.StatusResponse {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.latest
}

// survey returns, by id, the status of each other server that answers.
func (d *directory) survey(ctx context.Context, members []raftstore.Member) map[string]*wire.StatusResponse {
	timed, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	statuses := map[string]*wire.StatusResponse{}
	var asking sync.WaitGroup
	for address, line := range d.linesFor(members) {
		asking.Go(func() {
			peer := wireconnect.NewPeerServiceClient(line, transport.BaseURL, connect.WithReadMaxBytes(maxReplyBytes))
			status, err := peer.Status(timed, &wire.StatusRequest{Id: d.config.Self.ID, Address: d.config.Self.Address})
			if err != nil {
				if ctx.Err() == nil {
					line.HangUp() // After a partition, a new connection is quicker than an old one's retransmission.
				}
				return
			}
			d.mu.Lock()
			defer d.mu.Unlock()
			// Of two addresses that both work, the one that the server gives is kept.
			if id := status.GetId(); id != d.config.Self.ID && (statuses[id] == nil || address == status.GetAddress()) {
				statuses[id], d.found[id], d.claimed[id] = status, address, status.GetAddress()
			}
		})
	}
	asking.Wait()

	d.mu.Lock()
	defer d.mu.Unlock()
	if ctx.Err() == nil {
		d.latest = statuses
	}
	return statuses
}

// linesFor returns a line to each address worth asking, and forgets the servers that are not members.
func (d *directory) linesFor(members []raftstore.Member) map[string]*transport.Line {
	d.mu.Lock()
	defer d.mu.Unlock()
	// A server that is joining, or has been away, may not know who the members are.
	stranger := func(id, _ string) bool {
		return len(members) > 0 && d.latest[id] == nil && !slices.ContainsFunc(members, func(m raftstore.Member) bool { return m.ID == id })
	}
	addresses := slices.Concat(d.config.Seeds, slices.Collect(maps.Values(d.found)), slices.Collect(maps.Values(d.claimed)))
	maps.DeleteFunc(d.found, stranger)
	maps.DeleteFunc(d.claimed, stranger)
	for _, member := range members {
		if member.ID != d.config.Self.ID {
			addresses = append(addresses, member.Address)
		}
	}

	lines := map[string]*transport.Line{}
	for _, address := range addresses {
		if address == d.config.Self.Address || lines[address] != nil {
			continue
		}
		if lines[address] = d.lines[address]; lines[address] == nil {
			lines[address] = transport.NewLine(func() string { return address }, d.config.DialTLS)
		}
		delete(d.lines, address)
	}
	for _, unused := range d.lines {
		unused.HangUp()
	}
	d.lines = lines
	return maps.Clone(lines)
}

func (d *directory) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, line := range d.lines {
		line.HangUp()
	}
}

// watchPeers keeps the directory fresh, and fails if this server is no longer a member.
func (c *Cluster) watchPeers(ctx context.Context) error {
	for ok := true; ok; ok = transport.Sleep(ctx, surveyPeriod) {
		for id, status := range c.directory.survey(ctx, c.Raft.Members()) {
			// Servers that a recovery has left behind are of an earlier epoch, and have no say.
			if status.GetCallerRemoved() && status.GetEpoch() >= c.status().GetEpoch() {
				return fmt.Errorf("%s leads the fleet and says that this server is not a member: it was removed, or left behind by a recovery; "+
					"to use it again, empty %s and join with a token from `bulkhead server token`", NameOf(id), c.config.Dir)
			}
		}
	}
	return nil
}
