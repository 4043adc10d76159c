package cli

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

const (
	spinner     = `|/-\`
	framePeriod = 125 * time.Millisecond
	eraseLine   = "\r\x1b[K"
)

// progressLine is the last line of a terminal while a command waits.
type progressLine struct {
	// owner is held by the one wait that has the line.
	owner sync.Mutex

	mu    sync.Mutex // orders the writes to stderr
	drawn bool
}

// showProgress keeps what describe says on stderr until end is called, if a person is watching. A
// wait that is soon over shows nothing, and so does an empty description. Describe may ask the servers.
func (a *app) showProgress(ctx context.Context, describe func(context.Context) string) (end func()) {
	if a.json || !a.takesEscapes(a.stderr) || !a.progress.owner.TryLock() {
		return func() {}
	}
	began := time.Now()
	var latest atomic.Value
	stopAsking := inBackground(ctx, func(ctx context.Context) {
		for sleep(ctx, a.explainEvery/2) {
			latest.Store(describe(ctx))
		}
	})
	stopDrawing := inBackground(ctx, func(ctx context.Context) {
		for frame := 0; sleep(ctx, framePeriod); frame++ {
			if text, _ := latest.Load().(string); text != "" {
				a.drawProgress(fmt.Sprintf("%c %s %s", spinner[frame%len(spinner)], time.Since(began).Truncate(time.Second), text))
			} else {
				a.writeStderr("")
			}
		}
	})
	return func() {
		stopDrawing()
		stopAsking()
		a.writeStderr("")
		a.progress.owner.Unlock()
	}
}

// saying describes a wait of which no more is known.
func saying(text string) func(context.Context) string {
	return func(context.Context) string { return text }
}

func (a *app) drawProgress(text string) {
	if !inForeground(a.stderr) { // The line is the shell's prompt.
		return
	}
	// A line that wraps could not be erased.
	line := []rune(printable(text))
	line = line[:min(len(line), int(a.terminalSize().Columns)-1)]
	a.progress.mu.Lock()
	defer a.progress.mu.Unlock()
	fmt.Fprint(a.stderr, eraseLine+string(line))
	a.progress.drawn = true
}

// writeStderr puts text in the place of the progress line, which the next frame draws below it.
func (a *app) writeStderr(text string) {
	a.progress.mu.Lock()
	defer a.progress.mu.Unlock()
	if a.progress.drawn {
		text, a.progress.drawn = eraseLine+text, false
	}
	if text != "" {
		fmt.Fprint(a.stderr, text)
	}
}
