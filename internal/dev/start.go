package dev

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

const (
	demoTenant = "demo"
	// unfitPatience is how long, beyond one renewal, a node may be unfit before that counts as lasting.
	unfitPatience = 10 * time.Second
)

// seed adds pool demo/default once: if the user changes or deletes it, that stands.
func (f *fleet) seed(ctx context.Context) error {
	marker := f.path("seeded")
	if _, err := os.Stat(marker); err == nil {
		return nil
	}
	pool := &pb.Pool{Name: "default", Tenant: demoTenant, Sensitivity: string(placement.Internal), Image: "builtin:busybox", Memory: "256MiB", Overcommit: 4}
	admitsDemo := func(p *pb.Partition) bool {
		return slices.Contains([]string{placement.Shared, placement.Claimable, demoTenant}, p.GetTenancy())
	}
	if at := slices.IndexFunc(f.Partitions, admitsDemo); at >= 0 {
		pool.Sensitivity = f.Partitions[at].GetSensitivity()
	}
	demo := &pb.Fleet{Tenants: []*pb.Tenant{{Name: demoTenant}}, Pools: []*pb.Pool{pool}}
	if _, err := f.client.Fleet.Apply(ctx, &pb.ApplyRequest{Fleet: demo}); err != nil {
		return err
	}
	return durable.WriteFile(marker, nil, 0o600)
}

func (f *fleet) startNodes(ctx context.Context, env Env, shares []share) ([]*pb.Node, error) {
	var names, dirs []string
	for i := range shares {
		names = append(names, "node-"+strconv.Itoa(i+1))
		dirs = append(dirs, f.path(names[i]))
	}
	// The cores of a node that this run does without now belong to the others.
	if err := f.destroyVMs(func(dir string) bool { return !slices.Contains(dirs, dir) }); err != nil {
		return nil, err
	}
	for i, name := range names {
		if err := f.startNode(ctx, env, name, f.Partitions[i], shares[i]); err != nil {
			return nil, err
		}
	}
	nodes := make([]*pb.Node, len(names))
	for i, name := range names {
		unfitSince := time.Now()
		err := f.await(ctx, name, func() (err error) {
			if nodes[i], err = f.client.Nodes.GetNode(ctx, &pb.GetNodeRequest{Name: name}); err != nil {
				unfitSince = time.Now()
				return err
			}
			switch state := nodes[i].GetState(); {
			case state == api.NodeUnreachable:
				unfitSince = time.Now()
				return errors.New("it is unreachable")
			case state == api.NodeUnfit && time.Since(unfitSince) < unfitPatience+f.Lease/4:
				return errors.New(nodes[i].GetProblem())
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
		if problem := nodes[i].GetProblem(); problem != "" {
			return nil, fmt.Errorf("%s cannot take sessions: %s", name, problem)
		}
	}
	return nodes, nil
}

func (f *fleet) startNode(ctx context.Context, env Env, name string, partition *pb.Partition, share share) error {
	dir, tokenFile := f.path(name), f.path(name+".token")
	node, err := f.client.Nodes.GetNode(ctx, &pb.GetNodeRequest{Name: name})
	switch {
	case connect.CodeOf(err) == connect.CodeNotFound:
		err = f.prepareToJoin(ctx, dir, tokenFile, partition)
	case err != nil:
	case node.GetState() == api.NodeRevoked:
		f.Notify("%s is revoked and stays down; to replace it, run `bulkhead node remove %[1]s` and start again", name)
		return f.destroyVMs(func(other string) bool { return other == dir })
	case !proto.Equal(node.GetPartition(), partition):
		err = fmt.Errorf("%s joined as %s:%s and a node never changes its partition; pass the same --partition as before, or another --data-dir",
			name, node.GetPartition().GetSensitivity(), node.GetPartition().GetTenancy())
	}
	if err != nil {
		return err
	}
	if err := f.children.start(strings.Replace(name, "node", "watchdog", 1), "node", "watchdog", "--data-dir", dir); err != nil {
		return err
	}
	return f.children.start(name, "node", "run", "--data-dir", dir, "--name", name, "--addr", env.Addr, "--cacert", env.CACert,
		"--join-token-file", tokenFile, "--listen", "127.0.0.1:0", "--metadata-range", f.metadataRanges(),
		"--runtime", f.Runtime.Runtime, "--insecure-runtime="+strconv.FormatBool(f.Runtime.Insecure), "--accel", f.Runtime.Accel,
		"--containerd", f.Runtime.Containerd, "--kata-shim", f.Runtime.KataShim, "--kata-config", f.Runtime.KataConfig,
		"--cpus", share.cpus.String(), "--reserved-cpus", "none", "--memory", strconv.Itoa(share.memoryMiB)+"MiB")
}

// prepareToJoin also clears what a removed node of the same name left.
func (f *fleet) prepareToJoin(ctx context.Context, dir, tokenFile string, partition *pb.Partition) error {
	token, err := f.client.Nodes.CreateJoinToken(ctx, &pb.CreateJoinTokenRequest{Partition: partition})
	if err != nil {
		return err
	}
	if err := f.destroyVMs(func(other string) bool { return other == dir }); err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(dir), durable.WriteFile(tokenFile, []byte(token.GetToken()+"\n"), 0o600))
}
