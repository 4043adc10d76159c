package capture

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
)

// The bits of an entry in /proc/PID/pagemap, as proc_pid_pagemap(5) has them.
const (
	pagemapEntryBytes = 8
	pagePresent       = 1 << 63
	pageSwapped       = 1 << 62
	pagesAtOnce       = 4096
)

var pageBytes = int64(os.Getpagesize())

// A process is the address space of a host process. Reading it does not wake the process.
type process struct {
	pid          int
	mem, pagemap *os.File
	mappings     []mapping
}

// A mapping is one entry of proc_pid_smaps(5).
type mapping struct {
	start, end, offset int64
	permissions, path  string
	flags              []string
	// used means that some page of it is in memory or in swap.
	used bool
}

func (p *process) path(name string) string { return fmt.Sprintf("/proc/%d/%s", p.pid, name) }

func openProcess(pid int) (_ *process, err error) {
	p := &process{pid: pid}
	defer func() {
		if err != nil {
			p.close()
		}
		if errors.Is(err, os.ErrPermission) {
			err = fmt.Errorf("%w; the node agent needs CAP_SYS_PTRACE, and kernel.yama.ptrace_scope below 3", err)
		}
	}()
	if p.mem, err = os.Open(p.path("mem")); err != nil {
		return nil, err
	}
	if p.pagemap, err = os.Open(p.path("pagemap")); err != nil {
		return nil, err
	}
	smaps, err := os.Open(p.path("smaps"))
	if err != nil {
		return nil, err
	}
	defer smaps.Close()
	p.mappings, err = parseMappings(smaps)
	return p, err
}

func (p *process) close() { _, _ = p.mem.Close(), p.pagemap.Close() } // They were only read.

func parseMappings(smaps io.Reader) (mappings []mapping, err error) {
	lines := bufio.NewScanner(smaps)
	for lines.Scan() {
		fields := strings.Fields(lines.Text())
		if len(fields) < 2 {
			continue
		}
		if !strings.HasSuffix(fields[0], ":") {
			var m mapping
			var start, end uint64 // The kernel's own page is beyond an int64.
			if _, err := fmt.Sscanf(lines.Text(), "%x-%x %s %x", &start, &end, &m.permissions, &m.offset); err != nil {
				return nil, fmt.Errorf("unexpected mapping %q: %w", lines.Text(), err)
			}
			m.start, m.end, m.path = int64(start), int64(end), strings.Join(fields[min(5, len(fields)):], " ")
			mappings = append(mappings, m)
		} else if len(mappings) > 0 {
			switch m := &mappings[len(mappings)-1]; fields[0] {
			case "Rss:", "Swap:":
				m.used = m.used || fields[1] != "0"
			case "VmFlags:":
				m.flags = fields[1:]
			}
		}
	}
	return mappings, lines.Err()
}

func (m mapping) has(flag string) bool { return slices.Contains(m.flags, flag) }

// eachRun visits the runs of a mapping's pages that the process has touched. Reading the others would
// charge the VM for their page tables.
func (p *process) eachRun(ctx context.Context, m mapping, visit func(start, end int64) error) error {
	entries := make([]byte, pagesAtOnce*pagemapEntryBytes)
	// start is that of the run that is being gathered, and at is its end.
	start, at := m.start, m.start
	for at < m.end {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		batch := entries[:min(pagesAtOnce, (m.end-at)/pageBytes)*pagemapEntryBytes]
		if _, err := p.pagemap.ReadAt(batch, at/pageBytes*pagemapEntryBytes); err != nil {
			return fmt.Errorf("cannot read %s: %w", p.pagemap.Name(), err)
		}
		for entry := range slices.Chunk(batch, pagemapEntryBytes) {
			if binary.NativeEndian.Uint64(entry)&(pagePresent|pageSwapped) == 0 {
				if start < at {
					if err := visit(start, at); err != nil {
						return err
					}
				}
				start = at + pageBytes
			}
			at += pageBytes
		}
	}
	if start < at {
		return visit(start, at)
	}
	return nil
}
