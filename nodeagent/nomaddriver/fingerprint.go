package nomaddriver

import (
	"context"
	"errors"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

const (
	// Each fingerprint is a read at the leader, so a healthy node asks seldom.
	healthyPeriod   = 10 * time.Second
	unhealthyPeriod = 2 * time.Second
	// fingerprintTimeout outlasts an election.
	fingerprintTimeout = 10 * time.Second
)

// fingerprint sends the node's health and attributes, and again whenever they have changed.
func (d *driver) fingerprint(ctx context.Context, _ *plugpb.Empty, send func(*plugpb.Fingerprint) error) error {
	var sent *plugpb.Fingerprint
	for {
		if now := d.examine(ctx); !proto.Equal(now, sent) {
			if err := send(now); err != nil {
				return err
			}
			sent = now
		}
		period := unhealthyPeriod
		if sent.GetHealth() == plugpb.Health_HEALTH_HEALTHY {
			period = healthyPeriod
		}
		select {
		case <-time.After(period):
		case <-d.roomChanged:
		case <-ctx.Done():
			return nil
		}
	}
}

func (d *driver) noteRoomChanged() {
	select {
	case d.roomChanged <- struct{}{}:
	default:
	}
}

func (d *driver) examine(ctx context.Context) *plugpb.Fingerprint {
	servers, err := d.node.connect()
	if errors.Is(err, errNoNode) {
		return &plugpb.Fingerprint{Description: err.Error()}
	} else if err != nil {
		return &plugpb.Fingerprint{Health: plugpb.Health_HEALTH_UNHEALTHY, Description: err.Error()}
	}
	ctx, cancel := context.WithTimeout(ctx, fingerprintTimeout)
	defer cancel()
	node, err := servers.Nodes.GetNode(ctx, &pb.GetNodeRequest{Name: servers.enrolment.GetName()})
	if err != nil {
		// The servers go by the node's name to follow a drain, so that attribute must stay.
		d.log.Warn().Err(err).Msg("cannot ask the servers about this node")
		node = &pb.Node{
			Name: servers.enrolment.GetName(), Partition: servers.enrolment.GetPartition(),
			State: api.NodeUnreachable, Problem: "the driver gets no answer about it from the servers; see the agent's log",
		}
	}
	return fingerprintOf(node)
}

func fingerprintOf(node *pb.Node) *plugpb.Fingerprint {
	attributes := map[string]*plugpb.Attribute{}
	for name, text := range map[string]string{
		"node": node.GetName(), "state": node.GetState(), "runtime": node.GetRuntime(), "isolation": node.GetIsolation(),
		"sensitivity": node.GetPartition().GetSensitivity(), "tenancy": node.GetPartition().GetTenancy(), "claimed_by": node.GetClaimedBy(),
	} {
		if text != "" {
			attributes["driver.bulkhead."+name] = &plugpb.Attribute{Value: &plugpb.Attribute_Text{Text: text}}
		}
	}
	for name, number := range map[string]uint32{
		"cores": node.GetCores(), "free_cores": node.GetFreeCores(), "memory_mib": node.GetMemoryMib(), "free_memory_mib": node.GetFreeMemoryMib(),
	} {
		attributes["driver.bulkhead."+name] = &plugpb.Attribute{Value: &plugpb.Attribute_Number{Number: int64(number)}}
	}
	health := plugpb.Health_HEALTH_UNHEALTHY
	if node.GetState() == api.NodeReady {
		health = plugpb.Health_HEALTH_HEALTHY
	}
	description := "Bulkhead node " + node.GetName() + " is " + node.GetState() + ": " + node.GetProblem()
	return &plugpb.Fingerprint{Attributes: attributes, Health: health, Description: strings.TrimSuffix(description, ": ")}
}
