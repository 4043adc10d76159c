package cluster

import (
	"net/http"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
)

// LineTo reaches the server with this id, wherever it has moved. The caller hangs up.
func (c *Cluster) LineTo(id string) *transport.Line {
	address := func() string {
		member, _ := c.member(func(m raftstore.Member) bool { return m.ID == id })
		return c.directory.addressOf(raftstore.Member{ID: id, Address: member.Address})
	}
	return transport.NewLine(address, toServer(c.config.DialTLS, id))
}

// Do implements connect.HTTPClient, for a follower's own calls to the leader.
func (c *Cluster) Do(request *http.Request) (*http.Response, error) {
	line, err := c.LineToLeader(request.Context())
	if err != nil {
		return nil, err
	}
	if line == nil {
		return nil, raftstore.NoLeader("this server has just begun to lead")
	}
	return line.Do(request)
}
