package artifact

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// scanTimeout is for all of one session's artifacts, and includes the wait for a turn.
	scanTimeout = 2 * time.Minute
	// maxScans run at once, and only one of them for any tenant.
	maxScans       = 2
	maxResultBytes = 8 << 10
	// niceness keeps a scan from slowing the node agent, whose cores it shares.
	niceness = 5
)

// ScannerPath is where bulkhead-scan is installed: beside this executable.
func ScannerPath() string {
	self, _ := os.Executable() // Without it, the caller reports a missing file.
	return filepath.Join(filepath.Dir(self), "bulkhead-scan")
}

// Scanner runs bulkhead-scan, which parses what a guest wrote, and so gets no network and drops root
// before it reads a byte.
type Scanner struct {
	program string
	turns   chan struct{}
	// tenants holds a lock, as a chan struct{}, for each tenant that has had a scan.
	tenants sync.Map
}

// NewScanner does not look for the program until it is needed.
func NewScanner(program string) *Scanner {
	return &Scanner{program: program, turns: make(chan struct{}, maxScans)}
}

// Scan gives each copied path its result, and returns soon after ctx ends. A scan that does not run
// to its end has a finding that says so.
func (e *Exporter) Scan(ctx context.Context, assignment *wire.Assignment, exports []*wire.ExportedPath) {
	ctx, cancel := context.WithTimeout(ctx, scanTimeout)
	defer cancel()
	for _, exported := range exports {
		if exported.GetDigest() == "" {
			continue
		}
		var err error
		if exported.Scan, err = e.scanOne(ctx, assignment, exported); err == nil {
			continue
		}
		e.Log.Warn().Err(err).Str("session", assignment.GetSession()).Str("path", exported.GetPath()).Msg("cannot scan an artifact")
		switch {
		case ctx.Err() != nil:
			exported.Scan = wire.Unscanned("timeout")
		case errors.Is(err, errNoScanner):
			exported.Scan = wire.Unscanned("no_scanner")
		default:
			exported.Scan = wire.Unscanned("scanner_failed")
		}
	}
}

var errNoScanner = errors.New("install bulkhead-scan beside bulkhead, as `make install` does")

func (e *Exporter) scanOne(ctx context.Context, assignment *wire.Assignment, exported *wire.ExportedPath) (*wire.ScanResult, error) {
	own, _ := e.Scanner.tenants.LoadOrStore(assignment.GetPool().GetTenant(), make(chan struct{}, 1))
	for _, turns := range []chan struct{}{own.(chan struct{}), e.Scanner.turns} {
		select {
		case turns <- struct{}{}:
			defer func() { <-turns }()
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	content, err := e.open(assignment.GetSession(), exported.GetDigest())
	if err != nil {
		return nil, err
	}
	defer content.Close()
	name := path.Base(exported.GetPath())
	if exported.GetDirectory() {
		name = "" // Its entries have their own.
	}
	return e.Scanner.run(ctx, name, content)
}

func (s *Scanner) run(ctx context.Context, name string, content *os.File) (*wire.ScanResult, error) {
	var output, complaint bytes.Buffer
	cmd := exec.CommandContext(ctx, s.program, name)
	cmd.Env, cmd.Dir, cmd.Stdin = []string{}, "/", content
	free := func(int64) error { return nil }
	cmd.Stdout, cmd.Stderr = &meter{w: &output, room: maxResultBytes, charge: free}, &meter{w: &complaint, room: maxResultBytes, charge: free}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWIPC | syscall.CLONE_NEWPID}
	switch err := runNicely(cmd); {
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%w; %w", err, errNoScanner)
	case cmd.ProcessState.ExitCode() == 1: // Any other end is a crash, whose words may quote the content.
		return nil, fmt.Errorf("%w: %.200q", err, bytes.TrimSpace(complaint.Bytes()))
	case err != nil:
		return nil, err
	}
	result := &wire.ScanResult{}
	if protojson.Unmarshal(output.Bytes(), result) != nil || result.GetVersion() != wire.ScanVersion {
		return nil, fmt.Errorf("%s gave no result that this release can read; %w", s.program, errNoScanner)
	}
	return result, nil
}

func runNicely(cmd *exec.Cmd) error {
	// The scanner dies with the thread that started it. Unlocked, that thread could go to a goroutine
	// that ends it, as the gate's do when they cannot leave a session's namespace.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return err
	}
	_ = syscall.Setpriority(syscall.PRIO_PGRP, cmd.Process.Pid, niceness) // It may have ended already.
	return cmd.Wait()
}
