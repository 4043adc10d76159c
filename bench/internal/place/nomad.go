package place

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

const (
	// nomadPort is free, because the network namespace is the suite's own.
	nomadPort = 14646
	// nomadServer needs no heartbeats from its nodes, and serves its heap's size.
	nomadServer = `enable_debug = true
server {
  enabled           = true
  bootstrap_expect  = 1
  min_heartbeat_ttl = "30m"
}`
)

type nomadCluster struct {
	*rig.NomadAgent
	clients []*nomad.Client
	serial  atomic.Int64
	latest  atomic.Pointer[nomad.JobRegisterResponse]
}

func nomadOf(build rig.NomadBuild) starter {
	return func(ctx context.Context, dir string, size sizes, use func(context.Context, scheduler) error) error {
		agent, err := rig.StartNomad(ctx, build, dir, nomadPort, nomadServer)
		if err != nil {
			return err
		}
		defer agent.Kill()
		c := &nomadCluster{NomadAgent: agent}
		if err := agent.AwaitSigningKey(ctx); err != nil {
			return err
		}
		if err := registerNomadNodes(ctx, agent.RPC, build.Version, size.nodes); err != nil {
			return err
		}
		for range size.clients {
			client, err := agent.NewClient()
			if err != nil {
				return err
			}
			if _, err := client.Status().Leader(); err != nil {
				return err
			}
			c.clients = append(c.clients, client)
		}
		return use(ctx, c)
	}
}

func (c *nomadCluster) register(ctx context.Context, client, count int) (id string, _ error) {
	serial := c.serial.Add(1)
	id, command := fmt.Sprint("job-", serial), commandOf(serial)
	task := nomad.NewTask("agent", "raw_exec").SetConfig("command", command[0]).SetConfig("args", command[1:]).
		Require(&nomad.Resources{CPU: new(500), MemoryMB: new(256)})
	job := nomad.NewBatchJob(id, id, "global", nomad.JobDefaultPriority).AddDatacenter("dc1").AddTaskGroup(nomad.NewTaskGroup("agents", count).AddTask(task))
	registered, _, err := c.clients[client].Jobs().Register(job, new(nomad.WriteOptions).WithContext(ctx))
	c.latest.Store(registered)
	return id, err
}

func (c *nomadCluster) create(ctx context.Context, client, count int) error {
	_, err := c.register(ctx, client, count)
	return err
}

func (c *nomadCluster) placeOne(ctx context.Context) error {
	id, err := c.register(ctx, 0, 1)
	if err != nil {
		return err
	}
	for query := (&nomad.QueryOptions{WaitIndex: c.latest.Load().JobModifyIndex}).WithContext(ctx); ; {
		allocations, meta, err := c.clients[0].Jobs().Allocations(id, false, query)
		if err != nil || len(allocations) > 0 {
			return err
		}
		query.WaitIndex = meta.LastIndex
	}
}

// awaitPlaced blocks on the latest evaluation before it polls, since each poll has the server look at them all.
func (c *nomadCluster) awaitPlaced(ctx context.Context) error {
	for query := new(nomad.QueryOptions).WithContext(ctx); ; {
		evaluation, meta, err := c.API.Evaluations().Info(c.latest.Load().EvalID, query)
		if err != nil {
			return err
		}
		if query.WaitIndex = meta.LastIndex; evaluation.Status != nomad.EvalStatusPending {
			break
		}
	}
	query := (&nomad.QueryOptions{Params: map[string]string{"status": nomad.EvalStatusPending}, PerPage: 1}).WithContext(ctx)
	return rig.Poll(ctx, 20*time.Millisecond, func() error {
		waiting, _, err := c.API.Evaluations().List(query)
		if len(waiting) > 0 {
			return errors.New("an evaluation is pending")
		}
		return err
	})
}

// settle has nothing to wait for, because the nodes never fetch their allocations.
func (*nomadCluster) settle(context.Context, int) error { return nil }

// countPlaced is needed because an evaluation that placed nothing is complete too.
func (c *nomadCluster) countPlaced(ctx context.Context) (placed int, _ error) {
	jobs, _, err := c.API.Jobs().List(new(nomad.QueryOptions).WithContext(ctx))
	for _, job := range jobs {
		for _, group := range job.JobSummary.Summary {
			placed += group.Starting
		}
	}
	return placed, err
}

func (*nomadCluster) profile(_ context.Context, _ string, work func() error) error { return work() }

func (c *nomadCluster) pids() []int { return []int{c.PID()} }
