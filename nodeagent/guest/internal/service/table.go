package service

import (
	"slices"
	"strings"
	"sync"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// A running process buffers a little over half a MiB at most, so all output stays under 50 MiB.
const (
	maxRunning     = guestproto.MaxProcesses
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

func (t *table) start(spec guestproto.Process, b *binding) (*process, error) {
	if err := checkProcess(spec); err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.findLocked(spec.ID); p != nil {
		return p, nil
	}
	if running := t.prune(); running >= maxRunning && spec.ID != guestproto.MainProcess {
		return nil, guestproto.Errorf(guestproto.CodeLimit, "cannot start process %q: %d are running, which is the limit; end one first", spec.ID, running)
	}
	p := startProcess(spec, b, t.accounts, t.reaper)
	t.processes = append(t.processes, p)
	return p, nil
}

// list sends the processes that run, but for the main one.
func (t *table) list(send func(any) error) error {
	t.mu.Lock()
	processes := slices.Clone(t.processes)
	t.mu.Unlock()
	for _, p := range processes {
		if usage := p.output.usage(); !usage.finished && p.id != guestproto.MainProcess {
			if err := send(guestproto.Running{Process: p.listed, PID: p.pid(), Unread: usage.delivered}); err != nil {
				return err
			}
		}
	}
	return nil
}

// shortened returns a copy of what a list has room for.
func shortened(spec guestproto.Process) guestproto.Process {
	room := guestproto.MaxListedBytes
	take := func(words ...string) (taken []string) {
		for _, word := range words {
			if room > 0 {
				taken = append(taken, strings.Clone(word[:min(len(word), room)]))
			}
			room -= len(word) + 1
		}
		return taken
	}
	spec.Workdir = take(spec.Workdir)[0]
	spec.Argv = take(spec.Argv...)
	spec.Env, spec.User = take(spec.Env...), ""
	return spec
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
