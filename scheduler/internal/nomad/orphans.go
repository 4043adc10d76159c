package nomad

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// orphanGrace is what a stopped session gets by default.
const orphanGrace = 10 * time.Second

// endOrphans stops the sessions whose allocations have ended or no longer exist. One that is only told
// to stop is left to its driver, which knows its kill_timeout.
func (c Controller) endOrphans(ctx context.Context) (failure error) {
	// Read before Nomad is asked, so that every allocation here existed before Nomad's answer.
	allocations := map[string]map[string]string{} // by namespace and session
	c.State.Read(func(s *state.State) {
		for _, node := range s.Nodes() {
			for session := range node.NomadSessions() {
				task := session.Spec.GetNomad()
				if session.Termination != nil {
					continue
				}
				if allocations[task.GetNamespace()] == nil {
					allocations[task.GetNamespace()] = map[string]string{}
				}
				allocations[task.GetNamespace()][session.ID] = task.GetAllocation()
			}
		}
	})
	for namespace, bySession := range allocations {
		live, err := c.Nomad.liveAllocations(ctx, namespace)
		if err != nil {
			failure = cmp.Or(failure, fmt.Errorf("namespace %s: %w", namespace, err))
			continue
		}
		for session, allocation := range bySession {
			if !live[allocation] {
				failure = cmp.Or(failure, c.endOrphan(ctx, session, allocation))
			}
		}
	}
	return failure
}

func (c Controller) endOrphan(ctx context.Context, session, allocation string) error {
	c.Log.Info().Str("session", session).Str("allocation", allocation).Msg("stopping a session whose Nomad allocation has gone")
	stop := &wire.StopSession{Session: session, Grace: durationpb.New(orphanGrace), Who: state.WhoNomad + ", where its allocation has gone"}
	_, err := c.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_StopSession{StopSession: stop}})
	return err
}

// liveAllocations lists one namespace, because only that tells "none" from "not allowed". To a token
// that has lost its rights, Nomad says that an allocation is not found, and lists all namespaces as empty.
func (c *Client) liveAllocations(ctx context.Context, namespace string) (map[string]bool, error) {
	options, err := c.query(ctx, namespace)
	if err != nil {
		return nil, err
	}
	options.Params = map[string]string{"task_states": "false"}
	options.Filter = `ClientStatus != "` + strings.Join(endings, `" and ClientStatus != "`) + `"`
	list, meta, err := c.api.Allocations().List(options)
	if err != nil {
		return nil, err
	}
	if !meta.KnownLeader || meta.NextToken != "" {
		return nil, errors.New("the list of allocations is not whole, or is not from Nomad's leader")
	}
	live := make(map[string]bool, len(list))
	for _, alloc := range list {
		live[alloc.ID] = true
	}
	return live, nil
}
