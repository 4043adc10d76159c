package scheduler

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/cluster"
)

const rescueTimeout = 15 * time.Second

// Rescue asks a running fleet for an operator token, as the server whose keys are in dataDir. It only
// reads that directory, so the server may be running.
func Rescue(ctx context.Context, dataDir string, addrs []string) (*pb.CreateTokenResponse, error) {
	addrs, err := transport.ParseAddrs(addrs)
	if err != nil {
		return nil, err
	}
	s := &server{Config: Config{DataDir: dataDir}}
	if s.membership, err = readMembership(dataDir); err != nil {
		return nil, err
	}
	if s.membership.GetCa() == nil {
		return nil, fmt.Errorf("cannot find a server's keys in %s; pass its --data-dir", dataDir)
	}
	if err := s.unsealCA(); err != nil {
		return nil, err
	}
	own, err := newCertificate(s.ca, nil)
	if err != nil {
		return nil, err
	}
	servers := transport.NewClient(addrs, own.toServer())
	defer servers.Close()
	ctx, cancel := context.WithTimeout(ctx, rescueTimeout)
	defer cancel()
	request := &wire.RescueRequest{Server: cluster.NameOf(s.membership.GetId())}
	response, err := wireconnect.NewRescueServiceClient(servers, transport.BaseURL).Rescue(ctx, request)
	if api.RefusalOf(err).GetReason() == api.RefusalNoLeader {
		err = errors.Join(err, errors.New("if the quorum is lost for good, `bulkhead server recover` also makes a token"))
	}
	return response.GetCreated(), err
}
