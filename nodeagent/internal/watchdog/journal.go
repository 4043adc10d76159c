package watchdog

import (
	"time"

	"github.com/rs/zerolog"
)

const (
	maxPendingEntries = 64
	// A fault that lasts would otherwise be logged at every sweep.
	maxFaultsPerPeriod = 5
	faultPeriod        = 10 * time.Second
	flushTimeout       = time.Second
)

// journal logs from a goroutine of its own, and drops entries when that falls behind. A full disk
// or an unread pipe must not delay a freeze.
type journal struct {
	log, faults zerolog.Logger
	pending     chan func()
	flushed     chan struct{}
}

func newJournal(log zerolog.Logger) *journal {
	j := &journal{
		log:     log,
		faults:  log.Sample(&zerolog.BurstSampler{Burst: maxFaultsPerPeriod, Period: faultPeriod}),
		pending: make(chan func(), maxPendingEntries),
		flushed: make(chan struct{}),
	}
	go func() {
		defer close(j.flushed)
		for write := range j.pending {
			write()
		}
	}()
	return j
}

func (j *journal) note(message string) { j.add(func() { j.log.Info().Msg(message) }) }
func (j *journal) fault(err error) {
	j.add(func() { j.faults.Error().Err(err).Msg("watchdog fault") })
}

func (j *journal) add(write func()) {
	select {
	case j.pending <- write:
	default:
	}
}

func (j *journal) close() {
	close(j.pending)
	select {
	case <-j.flushed:
	case <-time.After(flushTimeout):
	}
}
