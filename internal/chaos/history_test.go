package chaos

import (
	"fmt"
	"maps"
	"math"
	"math/bits"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"
)

const (
	// never is when a call returns whose outcome is not known: it may take effect at any later time.
	never = time.Duration(math.MaxInt64)
	// searchTimeout bounds the search for one pool's order. Running out of it fails the test.
	searchTimeout = 2 * time.Minute
)

type verb string

const (
	create       verb = "create"
	stop         verb = "stop"
	pause        verb = "pause"
	revoke       verb = "revoke"
	resume       verb = "resume"
	listSessions verb = "list sessions"
	listHolds    verb = "list holds"
)

func (v verb) writes() bool { return v != listSessions && v != listHolds }

type outcome string

const (
	done outcome = "done"
	// refused is for a create in a held pool, or a stop of a session that does not exist.
	refused outcome = "refused"
	unknown outcome = "unknown"
)

// set holds some of a pool's sessions or holds, which the workload numbers from 0 to 63.
type set uint64

func only(number int) set { return 1 << number }

func (s set) String() string {
	numbers := []int{}
	for ; s != 0; s &= s - 1 {
		numbers = append(numbers, bits.TrailingZeros64(uint64(s)))
	}
	return fmt.Sprint(numbers)
}

// poolState is the model of one pool. A session is ended as soon as it has been told to end.
type poolState struct{ created, ended, holds set }

func (s poolState) String() string {
	return fmt.Sprintf("sessions %v, ended %v, holds %v", s.created, s.ended, s.holds)
}

// operation is one call, with all its retries. Times are on host.Uptime's clock.
type operation struct {
	client int
	pool   string
	verb   verb
	// subject is the session that is created or stopped, or the hold that is placed.
	subject          set
	called, returned time.Duration
	outcome          outcome
	// saw is as much of the pool's state as the answer shows.
	saw poolState
	// inForce is when the receipt of a pause or revoke says that nothing runs any more.
	inForce time.Duration
}

func (op operation) String() string {
	return fmt.Sprintf("%s %v: %s, saw %v", op.verb, op.subject, op.outcome, op.saw)
}

// step is the whole specification. A call with an unknown outcome does what the state dictates;
// that it never happened is the same as that it happened last of all.
func step(s poolState, op operation) (legal bool, next poolState) {
	next, legal = s, true
	switch op.verb {
	case create:
		if s.holds == 0 {
			next.created |= op.subject
		}
		legal = op.saw.holds == s.holds && (op.outcome == refused) == (s.holds != 0)
	case stop:
		next.ended |= op.subject & s.created
		legal = (op.outcome == refused) == (op.subject&s.created == 0)
	case pause:
		next.holds |= op.subject
	case revoke:
		next.holds, next.ended = s.holds|op.subject, s.created
	case resume:
		next.holds, legal = 0, op.saw.holds == s.holds
	case listHolds:
		legal = op.saw.holds == s.holds
	case listSessions:
		if s.created == s.ended {
			s.holds = 0 // Only a live session shows its holds.
		}
		legal = op.saw == s
	}
	return legal || op.outcome == unknown, next
}

var poolModel = porcupine.Model{
	Init:              func() any { return poolState{} },
	Step:              func(state, op, _ any) (bool, any) { return step(state.(poolState), op.(operation)) },
	DescribeOperation: func(op, _ any) string { return fmt.Sprint(op) },
}

func byPool(history []operation) map[string][]operation {
	pools := map[string][]operation{}
	for _, op := range history {
		pools[op.pool] = append(pools[op.pool], op)
	}
	return pools
}

// checkLinearizable judges each pool alone, which is enough since no call touches two. It hands the
// search that failed to draw.
func checkLinearizable(history []operation, draw func(porcupine.LinearizationInfo)) error {
	pools := byPool(history)
	for _, pool := range slices.Sorted(maps.Keys(pools)) {
		var calls []porcupine.Operation
		for _, op := range pools[pool] {
			calls = append(calls, porcupine.Operation{ClientId: op.client, Input: op, Call: int64(op.called), Return: int64(op.returned)})
		}
		if result := porcupine.CheckOperationsTimeout(poolModel, calls, searchTimeout); result != porcupine.Ok {
			_, search := porcupine.CheckOperationsVerbose(poolModel, calls, searchTimeout)
			draw(search)
			return fmt.Errorf("the history of pool %s is not shown to be linearizable (%s):%s", pool, result, describe(pools[pool]))
		}
	}
	return nil
}

func describe(history []operation) (text string) {
	for _, op := range history {
		text += fmt.Sprintf("\n\t%.3f to %.3f: client %d: %v", op.called.Seconds(), op.returned.Seconds(), op.client, op)
	}
	return text
}

// checkNothingLost compares what was acknowledged with a pool's state after the last call.
func checkNothingLost(history []operation, final poolState) error {
	for _, op := range history {
		lost := false
		switch op.verb {
		case create:
			lost = final.created&op.subject == 0
		case stop:
			lost = final.ended&op.subject == 0
		case pause, revoke:
			lost = final.holds&op.subject == 0 && firstLift(history, op) == never
		}
		if lost && op.outcome == done {
			return fmt.Errorf("pool %s has lost %q: it ends with %v", op.pool, op, final)
		}
	}
	return nil
}

// firstLift is the earliest moment at which a resume could have lifted a hold.
func firstLift(history []operation, hold operation) time.Duration {
	first := never
	for _, op := range history {
		if op.verb == resume && (op.outcome == unknown || op.saw.holds&hold.subject != 0) {
			first = min(first, op.called)
		}
	}
	return first
}
