// Package reconcile makes one node's VMs match what the servers want.
//
// It has two speeds. Freezing and thawing happen in converge, under one lock, and wait for no disk,
// guest or network. Everything slow (pulling, booting, following the command, destroying) happens in
// one worker per session, which asks converge for permission and never thaws.
package reconcile

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/spool"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

const (
	// period is how often converge runs when nothing else calls it.
	period = 500 * time.Millisecond
	// destroyTimeout is how long a VM may take to go before its node counts as unfit.
	destroyTimeout = time.Minute
)

// Why a session is ended at once.
var (
	errRevoked = errors.New("it was revoked")
	errUnknown = errors.New("the servers no longer place it on this node")
	errLostCPU = errors.New("a thread of one of its cores went offline or came back")
)

// Watchdog freezes every VM when the lease ends, even if this process cannot.
type Watchdog interface {
	Extend(ctx context.Context, until time.Duration) error
}

// Config describes the node.
type Config struct {
	// Dir holds the records of sessions.
	Dir      string
	Node     placement.Node
	Host     *vm.Host
	Logs     *spool.Store
	Watchdog Watchdog
	Log      zerolog.Logger
}

// Reconciler is a lease.Holder.
type Reconciler struct {
	Config
	records   records
	admission *admission
	// lifetime ends at Close, which stops the workers and leaves their VMs as they are.
	lifetime context.Context
	stop     context.CancelFunc
	workers  sync.WaitGroup
	// news has a value while there is something to report.
	news chan struct{}

	mu       sync.Mutex
	sessions map[string]*session
	held     map[fleet.Scope]bool
	applied  *wire.Position
	progress struct{ frozen, destroyed, thawed *wire.Position }
	// problem keeps new sessions from starting.
	problem error
	// leaseEnd and accounted are on host.Uptime's clock.
	leaseEnd, accounted time.Duration
	// converged is closed and replaced after each pass.
	converged chan struct{}
}

// session is what converge and a worker share. The reconciler's lock guards it.
type session struct {
	assignment *wire.Assignment
	// doom interrupts the worker, which then destroys the VM.
	doom   context.CancelCauseFunc
	doomed bool
	// unlisted means that the servers have dropped it, so it is forgotten once its VM is gone.
	unlisted bool

	// vm is set from the moment that its cgroup exists until it is frozen for destruction.
	vm *vm.VM
	// cancelBoot is set while the VM boots.
	cancelBoot context.CancelFunc
	frozen     bool
	// loose means that the VM is out of converge's hands, not known to be frozen, and not yet destroyed.
	loose bool
	// dying is when its destruction began, for as long as that lasts.
	dying time.Time
	// The guest's clock is behind until it has been set after the latest thaw.
	thaws, clockSetAfter int
	elapsed              time.Duration

	started   bool
	isolation string
	// outcome is set once nothing of the VM is left.
	outcome *wire.Outcome
}

// New adopts the VMs that an earlier process left, and destroys those that no record accounts for.
// Adopted VMs are frozen until the first lease. Seen is the latest position that their records know.
func New(ctx context.Context, config Config) (r *Reconciler, seen *wire.Position, err error) {
	r = &Reconciler{
		Config: config, records: records{config.Dir}, news: make(chan struct{}, 1),
		sessions: map[string]*session{}, converged: make(chan struct{}),
	}
	runs, err := r.records.loadRuns()
	if err != nil {
		return nil, nil, err
	}
	if r.admission, err = newAdmission(config.Node, r.records); err != nil {
		return nil, nil, err
	}
	if err := r.sweep(ctx, runs); err != nil {
		return nil, nil, err
	}

	r.lifetime, r.stop = context.WithCancel(context.WithoutCancel(ctx))
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, run := range runs {
		r.adopt(run)
		if run.GetPosition().Compare(seen) > 0 {
			seen = run.GetPosition()
		}
	}
	r.converge()
	r.workers.Go(r.tick)
	return r, seen, nil
}

func (r *Reconciler) sweep(ctx context.Context, runs []*wire.Run) error {
	recorded := map[string]bool{}
	for _, run := range runs {
		recorded[run.GetVm()] = true
	}
	ctx, cancel := context.WithTimeout(ctx, destroyTimeout)
	defer cancel()
	ids, err := r.Host.List()
	for _, id := range ids {
		if !recorded[id] {
			r.Log.Info().Str("vm", id).Msg("destroying a VM that ran no session")
			err = errors.Join(err, r.Host.Destroy(ctx, id))
		}
	}
	return err
}

func (r *Reconciler) tick() {
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			r.update(func() {})
		case <-r.lifetime.Done():
			return
		}
	}
}

// Close stops managing the VMs and leaves them to the watchdog, and to the next process.
func (r *Reconciler) Close() {
	r.stop()
	r.workers.Wait()
}

// update makes a change and acts on it, in one step.
func (r *Reconciler) update(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.account()
	change()
	r.converge()
}

// await returns once ready, which is called under the lock, is true.
func (r *Reconciler) await(ctx context.Context, ready func() bool) error {
	for {
		r.mu.Lock()
		done, converged := ready(), r.converged
		r.mu.Unlock()
		if done {
			return nil
		}
		select {
		case <-converged:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Apply takes the servers' word. When it returns, every held or revoked VM is frozen or freezing.
func (r *Reconciler) Apply(update *wire.FollowResponse) {
	r.update(func() {
		r.applied, r.held = update.GetPosition(), map[fleet.Scope]bool{}
		for _, scope := range update.GetHeld() {
			r.held[fleet.ScopeOf(scope)] = true
		}
		listed := map[string]bool{}
		for _, assignment := range update.GetAssignments() {
			listed[assignment.GetSession()] = true
			r.assign(assignment)
		}
		for _, id := range update.GetRemovedSessions() {
			r.unlist(id)
		}
		for id := range r.sessions {
			if update.GetSnapshot() && !listed[id] {
				r.unlist(id)
			}
		}
		// Even with nothing new: a server that has restarted knows nothing of this node's progress.
		r.announce()
	})
}

func (r *Reconciler) assign(assignment *wire.Assignment) {
	s := r.sessions[assignment.GetSession()]
	if s == nil {
		s = &session{assignment: assignment}
		r.launch(s, &worker{})
	}
	s.assignment = assignment
	if assignment.GetTermination().GetRevoke() {
		s.condemn(errRevoked)
	}
	if assignment.GetTermination().GetWithoutThaw() {
		s.condemn(errStopped)
	}
}

func (r *Reconciler) unlist(id string) {
	if s := r.sessions[id]; s != nil {
		s.unlisted = true
		s.condemn(errUnknown)
	}
}

func (s *session) condemn(cause error) {
	s.doomed = true
	s.doom(cause)
}

// Extend tells the watchdog first, so that nothing thaws unguarded. If that works, the lease is
// extended, and the error is why the node is unfit for new sessions.
func (r *Reconciler) Extend(ctx context.Context, until time.Duration) (problem error) {
	if err := r.Watchdog.Extend(ctx, until); err != nil {
		return err
	}
	r.update(func() { r.leaseEnd, problem = until, cmp.Or(r.problem, r.overdue()) })
	return problem
}

// SetProblem says why the node is unfit for new sessions, or nil. Those already placed here wait.
func (r *Reconciler) SetProblem(problem error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.problem = problem
}

// Reshape takes the node's present CPUs, and ends the sessions whose cores are not as they were given.
func (r *Reconciler) Reshape(node placement.Node) {
	misfits := r.admission.reshape(node)
	r.update(func() {
		for _, id := range misfits {
			if s := r.sessions[id]; s != nil {
				s.condemn(errLostCPU)
			}
		}
		r.announce()
	})
}

// DestroyAll is for a node that has been revoked. It returns once no VM is left.
func (r *Reconciler) DestroyAll(ctx context.Context) error {
	r.update(func() {
		for _, s := range r.sessions {
			s.condemn(errRevoked)
		}
	})
	return r.await(ctx, func() bool { return !r.destroying() })
}
