package place

import (
	"context"
	"errors"
	"io"
	"path/filepath"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

const commandBytes = 200

// measureBareRaft finds the limit of anything built on hashicorp/raft and raft-boltdb, as both sides are:
// one member in this process, with a state machine that does nothing.
func measureBareRaft(ctx context.Context, b *measure.Bench, size sizes) error {
	rate := measure.Figure{Name: "bare hashicorp/raft: concurrent commands", Unit: "commits/s"}
	latency := measure.Figure{Name: "bare hashicorp/raft: one commit, p50", Unit: "ms"}
	for range b.Runs {
		dir, err := b.TempDir("raft")
		if err != nil {
			return err
		}
		err = withBareRaft(ctx, dir, func(commit func() error) error {
			took := make([]time.Duration, size.samples/4)
			for i := range took {
				time.Sleep(sampleGap)
				began := time.Now()
				if err := commit(); err != nil {
					return err
				}
				took[i] = time.Since(began)
			}
			began := time.Now()
			err := measure.Share(ctx, size.clients, 2*size.bulk, func(context.Context, int) error { return commit() })
			rate.Runs = append(rate.Runs, float64(2*size.bulk)/time.Since(began).Seconds())
			latency.Runs = append(latency.Runs, measure.Milliseconds(measure.Median(took)))
			return err
		})
		if err != nil {
			return err
		}
	}
	b.Figure(rate)
	b.Figure(latency)
	return nil
}

func withBareRaft(ctx context.Context, dir string, use func(commit func() error) error) error {
	logs, err := raftboltdb.NewBoltStore(filepath.Join(dir, "raft.db"))
	if err != nil {
		return err
	}
	defer logs.Close()
	config, snapshots := raft.DefaultConfig(), raft.NewDiscardSnapshotStore()
	config.LocalID, config.Logger, config.BatchApplyCh = "alone", hclog.NewNullLogger(), true
	config.HeartbeatTimeout, config.LeaderLeaseTimeout = 50*time.Millisecond, 50*time.Millisecond
	address, transport := raft.NewInmemTransport("")
	if err := raft.BootstrapCluster(config, logs, logs, snapshots, transport, raft.Configuration{Servers: []raft.Server{{ID: config.LocalID, Address: address}}}); err != nil {
		return err
	}
	member, err := raft.NewRaft(config, idleMachine{}, logs, logs, snapshots, transport)
	if err != nil {
		return err
	}
	commit := func() error { return member.Apply(make([]byte, commandBytes), 0).Error() }
	if err = rig.Until(ctx, commit); err == nil {
		err = use(commit)
	}
	return errors.Join(err, member.Shutdown().Error())
}

type idleMachine struct{}

func (idleMachine) Apply(*raft.Log) any                 { return nil }
func (idleMachine) Snapshot() (raft.FSMSnapshot, error) { return nil, errors.ErrUnsupported }
func (idleMachine) Restore(io.ReadCloser) error         { return errors.ErrUnsupported }
