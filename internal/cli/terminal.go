package cli

import (
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// terminal switches the user's terminal in and out of raw mode. A nil terminal is never raw.
type terminal struct {
	fd int

	mu     sync.Mutex
	cooked *term.State // Set while raw.
	closed bool
}

// setRaw may be called from any goroutine, and does nothing once the terminal is closed.
func (t *terminal) setRaw(raw bool) error {
	if t == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	var err error
	switch {
	case raw && t.cooked == nil && !t.closed:
		t.cooked, err = term.MakeRaw(t.fd)
	case !raw && t.cooked != nil:
		err = term.Restore(t.fd, t.cooked)
		t.cooked = nil
	}
	if err != nil {
		return fmt.Errorf("cannot set the terminal's mode: %w", err)
	}
	return nil
}

func (t *terminal) isRaw() bool {
	if t == nil {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.cooked != nil
}

// close restores the terminal for good.
func (t *terminal) close() {
	t.mu.Lock()
	t.closed = true
	t.mu.Unlock()
	_ = t.setRaw(false) // This fails only on a terminal that has hung up.
}

// terminalSize is the size of the user's window, or 24x80 if there is none.
func (a *app) terminalSize() *pb.TerminalSize {
	for _, stream := range []io.Writer{a.stdin, a.stdout, a.stderr} {
		if file, ok := stream.(*os.File); ok {
			if columns, rows, err := term.GetSize(int(file.Fd())); err == nil && rows > 0 && columns > 0 {
				return &pb.TerminalSize{Rows: uint32(rows), Columns: uint32(columns)}
			}
		}
	}
	return &pb.TerminalSize{Rows: 24, Columns: 80}
}

func isTerminal(stream io.Writer) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// inForeground is false while a shell runs this process as a background job on that terminal.
func inForeground(stream io.Writer) bool {
	file, ok := stream.(*os.File)
	if !ok {
		return false
	}
	group, err := unix.IoctlGetUint32(int(file.Fd()), unix.TIOCGPGRP)
	return err != nil || int(group) == unix.Getpgrp()
}
