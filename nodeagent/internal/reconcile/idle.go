package reconcile

import (
	"math"
	"sync/atomic"
	"time"
)

const (
	// idlePercent is the most of one CPU that an idle VM's host processes use between two samples. An
	// emulated guest that only sleeps uses about 0.5.
	idlePercent = 5
	// A quarter of park_after lies between two samples, within these bounds.
	minSamplePeriod, maxSamplePeriod = 250 * time.Millisecond, 5 * time.Second
)

// idleness follows one session through one turn.
type idleness struct {
	w *worker
	// after is zero if the session never parks.
	after time.Duration
	// since is when it was last seen doing anything.
	since   time.Time
	sampled time.Time
	used    time.Duration
}

func (w *worker) watchIdleness() *idleness {
	i := &idleness{w: w, since: time.Now(), sampled: time.Now()}
	if w.pool.Parks(w.assignment.GetSpec()) {
		i.after = w.pool.ParkAfter
		i.used, _ = w.machine.CPUTime() // At worst the first sample finds it busy.
	}
	return i
}

func (i *idleness) untilSample() time.Duration {
	if i.after == 0 {
		return math.MaxInt64
	}
	return min(max(i.after/4, minSamplePeriod), maxSamplePeriod) - time.Since(i.sampled)
}

// sample reports whether the session has been idle for long enough. It asks the kernel without the lock.
func (i *idleness) sample() bool {
	if i.untilSample() > 0 {
		return false
	}
	w, now := i.w, time.Now()
	used, err := w.machine.CPUTime()
	working := err != nil || used-i.used > now.Sub(i.sampled)*idlePercent/100
	i.sampled, i.used = now, used
	w.r.mu.Lock()
	busy := w.s.frozen || w.r.busyAfter(w.s, i.since)
	w.r.mu.Unlock()
	if working || busy {
		i.since = time.Now()
	}
	// A VM that waits for its disk, or for a core that it shares, uses little and is not idle.
	return time.Since(i.since) >= i.after && w.machine.Resting()
}

// busyAfter reports whether anything but its use of the CPU has kept a session from being idle since then.
func (r *Reconciler) busyAfter(s *session, since time.Time) bool {
	return !s.started || !s.audience.open || s.assignment.GetTermination() != nil ||
		s.calls > 0 || s.lastCall.After(since) || s.stirredAfter(since)
}

// stirredAfter reports whether the guest has written output, or waited for something outside, since then.
func (s *session) stirredAfter(since time.Time) bool {
	if s.writing.after(since) {
		return true
	}
	for _, follower := range s.audience.followers {
		if waiter, ok := follower.(Waiter); ok {
			if inFlight, last := waiter.Busy(); inFlight || last.After(since) {
				return true
			}
		}
	}
	return false
}

// activity is something that one goroutine does too often to take the reconciler's lock for it.
type activity struct {
	ongoing atomic.Bool
	ended   atomic.Pointer[time.Time]
}

func (a *activity) begin() { a.ongoing.Store(true) }

func (a *activity) end() {
	a.ended.Store(new(time.Now()))
	a.ongoing.Store(false)
}

func (a *activity) after(since time.Time) bool {
	if a.ongoing.Load() {
		return true
	}
	ended := a.ended.Load()
	return ended != nil && ended.After(since)
}
