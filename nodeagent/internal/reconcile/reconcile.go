// Package reconcile makes one node's VMs match what the servers want.
//
// It has two speeds. Freezing and thawing happen in converge, under one lock, and wait for no disk,
// guest or network. Everything slow (pulling, booting, following the command, destroying) happens in
// one worker per session, which asks converge for permission and never thaws.
//
// A VM has cores for one turn at a time. Its worker ends a turn by parking it, and only the servers
// begin one. A warm VM is kept as a session that has no command, until a real one claims it.
package reconcile

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/local"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/spool"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

const (
	// period is how often converge runs when nothing else calls it.
	period         = 500 * time.Millisecond
	positionPeriod = 100 * time.Millisecond
	// destroyTimeout is how long a VM may take to go before its node counts as unfit.
	destroyTimeout = time.Minute
)

// Why a session is ended at once.
var (
	errRevoked = errors.New("it was revoked")
	errLost    = errors.New("the servers gave it up as lost")
	errUnknown = errors.New("the servers no longer place it on this node")
	errLostCPU = errors.New("a thread of one of its cores went offline or came back")
)

// Config describes the node.
type Config struct {
	// Dir holds the records of sessions.
	Dir      string
	Node     placement.Node
	Host     *vm.Host
	Logs     *spool.Store
	Local    local.Store
	Watchdog Watchdog
	Keeper   Keeper
	// Listeners are told of each session's life.
	Listeners []Listener
	Artifacts Exporter
	Audit     audit.Recorder
	Log       zerolog.Logger
}

// Reconciler is a lease.Holder.
type Reconciler struct {
	Config
	records   records
	admission *admission
	spent     *spent
	// lifetime ends at Close, which stops the workers and leaves their VMs as they are.
	lifetime context.Context
	stop     context.CancelFunc
	workers  sync.WaitGroup
	// captures is the Keeper's context.
	captures    context.Context
	endCaptures context.CancelCauseFunc
	// news has a value while there is something to report.
	news chan struct{}
	// reading orders the readings of the local holds, and guarding the calls to the watchdog. Each is taken before mu.
	reading, guarding sync.Mutex

	mu       sync.Mutex
	sessions map[string]*session
	held     map[fleet.Scope]bool
	// heldLocally has the scopes of the holds in local.
	heldLocally map[fleet.Scope]bool
	local       local.View
	// seen is the latest position that this or an earlier process acted on. Applied is nil until this one has.
	seen, applied *wire.Position
	// toldSpared is what the watchdog was last asked to spare.
	toldSpared []string
	progress   struct{ frozen, destroyed, thawed *wire.Position }
	// problem keeps new sessions from starting.
	problem error
	// leaseEnd and accounted are on host.Uptime's clock.
	leaseEnd, accounted time.Duration
	// lapse runs a pass at leaseEnd, so that sessions close on time.
	lapse *time.Timer
	// converged is closed and replaced after each pass.
	converged chan struct{}
}

// New adopts the VMs that an earlier process left, and destroys those that no record accounts for.
// Adopted VMs are frozen until the first lease, unless their pools keep running. Seen is the latest
// position that an earlier process acted on.
func New(ctx context.Context, config Config) (r *Reconciler, seen *wire.Position, err error) {
	config.Audit = audit.OrDiscard(config.Audit)
	r = &Reconciler{
		Config: config, records: records{config.Dir}, news: make(chan struct{}, 1),
		sessions: map[string]*session{}, converged: make(chan struct{}), lapse: time.NewTimer(0),
	}
	runs, err := r.records.loadRuns()
	if err != nil {
		return nil, nil, err
	}
	if r.admission, err = newAdmission(config.Node, r.records); err != nil {
		return nil, nil, err
	}
	if r.spent, err = loadSpent(r.records.spentDir(), maxSpent); err != nil {
		return nil, nil, err
	}
	if seen, err = r.records.loadPosition(); err != nil {
		return nil, nil, err
	}
	if err := r.sweep(ctx, runs); err != nil {
		return nil, nil, err
	}
	r.takeLocalHolds(r.Local.View())

	r.lifetime, r.stop = context.WithCancel(context.WithoutCancel(ctx))
	r.captures, r.endCaptures = context.WithCancelCause(r.lifetime)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, run := range runs {
		r.adopt(run)
		if run.GetPosition().Compare(seen) > 0 {
			seen = run.GetPosition()
		}
	}
	r.seen, r.accounted = seen, host.Uptime()
	r.converge()
	r.workers.Go(func() { transport.Every(r.lifetime, period, func() { r.update(func() {}) }) })
	r.workers.Go(r.watchLease)
	r.workers.Go(func() { transport.Every(r.lifetime, period, r.readLocalHolds) })
	r.workers.Go(r.keepWatchdogTold)
	r.workers.Go(func() { r.keepPosition(seen) })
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

// Close stops managing the VMs and leaves them to the watchdog, and to the next process.
func (r *Reconciler) Close() {
	r.stop()
	r.workers.Wait()
	r.Local.RemoveFence()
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

// awaitFor is await, but gives up without an error after a while.
func (r *Reconciler) awaitFor(ctx context.Context, patience time.Duration, ready func() bool) (done bool, err error) {
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	done = r.await(limited, ready) == nil
	return done, context.Cause(ctx)
}

// notify has all who await look again. The caller holds the lock.
func (r *Reconciler) notify() {
	close(r.converged)
	r.converged = make(chan struct{})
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
	r.endCaptures(errBanned) // Nobody could fetch them.
	r.update(func() {
		for _, s := range r.sessions {
			s.condemn(errRevoked)
		}
	})
	return r.await(ctx, func() bool { return !r.destroying() && !r.keeping() })
}
