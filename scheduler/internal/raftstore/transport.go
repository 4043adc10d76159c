package raftstore

import (
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
)

// Transport carries Raft's messages. The Store closes it.
type Transport interface {
	raft.Transport
	raft.WithPreVote
	raft.WithClose
}

// persistent keeps offering entries to a follower that does not answer. Told of each failure, Raft
// would back off for up to ten seconds, and a follower that had come back would be of no use to a
// quorum for a whole lease.
type persistent struct {
	Transport
	disk   *haltingLog
	member atomic.Pointer[raft.Raft]
}

var errStalled = errors.New("this server is waiting for its disk")

func (p *persistent) AppendEntries(id raft.ServerID, target raft.ServerAddress, request *raft.AppendEntriesRequest, response *raft.AppendEntriesResponse) error {
	// Heartbeats are retried promptly as it is, and their failures are what gets logged.
	heartbeat := request.PrevLogEntry == 0 && len(request.Entries) == 0
	for {
		// Heartbeats need no disk, and would keep in office a leader that can commit nothing.
		if p.disk.stalled() {
			return errStalled
		}
		err := p.Transport.AppendEntries(id, target, request, response)
		if err == nil || heartbeat || !p.stillLeads(id, request.Term) {
			return err
		}
		time.Sleep(2 * retryPause)
	}
}

func (p *persistent) stillLeads(follower raft.ServerID, term uint64) bool {
	member := p.member.Load()
	return member != nil && member.State() == raft.Leader && member.CurrentTerm() == term &&
		slices.ContainsFunc(member.GetConfiguration().Configuration().Servers, func(s raft.Server) bool { return s.ID == follower })
}

// AppendEntriesPipeline is refused: with one batch in flight there is nothing to pipeline.
func (*persistent) AppendEntriesPipeline(raft.ServerID, raft.ServerAddress) (raft.AppendPipeline, error) {
	return nil, raft.ErrPipelineReplicationNotSupported
}
