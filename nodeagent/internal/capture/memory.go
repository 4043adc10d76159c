package capture

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/evidence"
)

// maxIndexBytes bounds memory.maps, which is gathered in the agent's memory.
const maxIndexBytes = 64 << 20

// copyGuestRAM takes the one mapping of QEMU's that has the guest's size and is kept from forks, as
// QEMU asks for all of a guest's memory and for none of its own.
func copyGuestRAM(ctx context.Context, out *evidence.Encoder, vmm, memoryMiB int) error {
	p, err := openProcess(vmm)
	if err != nil {
		return err
	}
	defer p.close()
	found := slices.DeleteFunc(p.mappings, func(m mapping) bool {
		return m.end-m.start != int64(memoryMiB)<<20 || !m.has("wr") || !m.has("dc")
	})
	if len(found) != 1 {
		return fmt.Errorf("cannot tell which part of the VMM is the guest's memory: it has %d such mappings of %d MiB, and should have one", len(found), memoryMiB)
	}
	ram := found[0]
	if ram.has("sh") {
		// Kata's is a file, of which virtiofsd may have written pages that QEMU has yet to map.
		return copyFile(ctx, out, p.path(fmt.Sprintf("map_files/%x-%x", ram.start, ram.end)), ram.offset, ram.offset+ram.end-ram.start)
	}
	skipTo := func(address int64) error { return out.Skip(uint64(address-ram.start) - out.Size()) }
	err = p.eachRun(ctx, ram, func(start, end int64) error {
		if err := skipTo(start); err != nil {
			return err
		}
		return copyRange(out, p.mem, start, end)
	})
	if err != nil {
		return err
	}
	return skipTo(ram.end)
}

// A container has no RAM of its own. In its place go the pages that its processes have touched and
// could have written, one after another, and an index that says whose each run is.
type container struct {
	init  int
	pids  []int
	index bytes.Buffer
}

func (c *container) copyMemory(ctx context.Context, out *evidence.Encoder) error {
	own, err := pidNamespace(c.init)
	if err != nil {
		return err
	}
	c.index.WriteString("offset\tlength\thost_pid\tname\taddress\tpermissions\tpath\n")
	for _, pid := range c.pids {
		if err := c.copyProcess(ctx, out, pid, own); err != nil {
			return err
		}
	}
	return nil
}

func pidNamespace(pid int) (string, error) { return os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", pid)) }

func (c *container) copyProcess(ctx context.Context, out *evidence.Encoder, pid int, namespace string) error {
	p, err := openProcess(pid)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return nil // It was exiting, which a freeze does not stop.
	} else if err != nil {
		return err
	}
	defer p.close()
	// This leaves out the shim. Asked after opening, it also leaves out a stranger who got the pid.
	if theirs, _ := pidNamespace(pid); theirs != namespace {
		return nil
	}
	name, _ := os.ReadFile(p.path("comm"))
	for _, m := range p.mappings {
		if !m.used || !m.has("wr") && m.path != "" {
			continue
		}
		err := p.eachRun(ctx, m, func(start, end int64) error {
			if c.index.Len() > maxIndexBytes {
				return errors.New("the container's memory is in too many pieces to list")
			}
			fmt.Fprintf(&c.index, "%d\t%d\t%d\t%+q\t%#x\t%s\t%+q\n", out.Size(), end-start, pid, bytes.TrimSpace(name), start, m.permissions, m.path)
			return copyRange(out, p.mem, start, end)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *container) copyIndex(out *evidence.Encoder) error {
	_, err := c.index.WriteTo(out)
	return err
}
