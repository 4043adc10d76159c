package service

import (
	"slices"
	"strings"
	"sync"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// A running process buffers a little over half a MiB at most, so all output stays under 50 MiB.
const (
	maxRunning     = 64
	maxExited      = 256
	maxExitedBytes = 8 << 20
)

// table holds the running processes and the last to have exited. The main process counts towards no
// limit and is never forgotten.
type table struct {
	reaper   *reaper
	accounts accounts

	mu        sync.Mutex
	processes []*process // oldest first
}

func (t *table) find(id string) *process {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.findLocked(id)
}

func (t *table) findLocked(id string) *process {
	if i := slices.IndexFunc(t.processes, func(p *process) bool { return p.id == id }); i >= 0 {
		return t.processes[i]
	}
	return nil
}

func (t *table) start(spec guestproto.Process, b *binding) error {
	if err := checkProcess(spec); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.findLocked(spec.ID) != nil {
		return nil
	}
	if running := t.prune(); running >= maxRunning && spec.ID != guestproto.MainProcess {
		return guestproto.Errorf(guestproto.CodeLimit, "cannot start process %q: %d are running, which is the limit; end one first", spec.ID, running)
	}
	t.processes = append(t.processes, startProcess(spec, b, t.accounts, t.reaper))
	return nil
}

func checkProcess(spec guestproto.Process) error {
	const idCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"
	if spec.ID == "" || len(spec.ID) > guestproto.MaxIDBytes || strings.Trim(spec.ID, idCharacters) != "" {
		return invalid(`cannot start process %.100q: an id is 1 to %d letters, digits, "-" and "_"`, spec.ID, guestproto.MaxIDBytes)
	}
	if len(spec.Argv) == 0 {
		return invalid("cannot start process %q: it has no command", spec.ID)
	}
	return checkEnv(spec.Env)
}

// prune forgets exited processes beyond the limits, and returns how many are running. Those whose
// output has been read to its end go first, and then the oldest.
func (t *table) prune() (running int) {
	type exited struct {
		*process
		bytes uint64
	}
	var collected, uncollected []exited
	var bytes uint64
	for _, p := range t.processes {
		switch usage := p.output.usage(); {
		case p.id == guestproto.MainProcess:
		case !usage.finished:
			running++
		case usage.collected:
			collected = append(collected, exited{p, usage.bytes})
			bytes += usage.bytes
		default:
			uncollected = append(uncollected, exited{p, usage.bytes})
			bytes += usage.bytes
		}
	}
	for queue := slices.Concat(collected, uncollected); len(queue) > maxExited || bytes > maxExitedBytes; queue = queue[1:] {
		t.processes = slices.DeleteFunc(t.processes, func(p *process) bool { return p == queue[0].process })
		bytes -= queue[0].bytes
	}
	return running
}
