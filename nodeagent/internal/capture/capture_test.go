package capture

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/evidence"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// standIn is a simulated VM: a mapping of this process that is marked as QEMU marks a guest's memory,
// and a sparse file. Real ones are captured in internal/e2e.
type standIn struct {
	vm.Contents
	ram         []byte
	undisturbed func() error
}

func newStandIn(t *testing.T) *standIn {
	const memoryMiB = 5
	// The pages at either end keep it from merging with its neighbours.
	whole, err := unix.Mmap(-1, 0, memoryMiB<<20+2*int(pageBytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Munmap(whole)) })
	s := &standIn{ram: whole[pageBytes:][:memoryMiB<<20], undisturbed: func() error { return nil }}
	must(t, unix.Madvise(s.ram, unix.MADV_DONTFORK))
	_, _ = rand.Read(s.ram[1<<20:][:600<<10]) // It never fails.
	copy(s.ram[len(s.ram)-4:], "last")

	dir := t.TempDir()
	s.Contents = vm.Contents{Isolation: vm.KVM, VMM: os.Getpid(), MemoryMiB: memoryMiB, Disk: filepath.Join(dir, "disk"), DiskMount: filepath.Join(dir, "none")}
	disk, err := os.Create(s.Disk)
	must(t, err)
	_, err = disk.WriteAt([]byte("on the disk"), 2<<20+1)
	must(t, errors.Join(err, disk.Truncate(4<<20), disk.Close()))
	return s
}

func assignment(session string) *wire.Assignment {
	return &wire.Assignment{Session: session, Spec: &pb.SessionSpec{Pool: "acme/main"}, Placement: &wire.Placement{Node: "n"}}
}

func (s *standIn) Frozen(session string) (reconcile.Frozen, error) {
	return reconcile.Frozen{Assignment: assignment(session), Contents: s.Contents, Undisturbed: s.undisturbed}, nil
}

func (s *standIn) take(ctx context.Context) (chunks []*pb.CaptureChunk, err error) {
	session, _ := s.Frozen("s-1")
	_, err = take(ctx, session, func(chunk *pb.CaptureChunk) error {
		chunks = append(chunks, chunk)
		return nil
	})
	return chunks, err
}

// files returns the memory and the disk of a capture.
func files(t *testing.T, chunks []*pb.CaptureChunk) (memory, disk []byte) {
	t.Helper()
	dir := t.TempDir()
	_, err := evidence.Extract(t.Context(), dir, "s-1", 1<<30, func() (chunk *pb.CaptureChunk, _ error) {
		if len(chunks) == 0 {
			return nil, io.EOF
		}
		chunk, chunks = chunks[0], chunks[1:]
		return chunk, nil
	})
	must(t, err)
	memory, err = os.ReadFile(filepath.Join(dir, evidence.Memory))
	must(t, err)
	disk, err = os.ReadFile(filepath.Join(dir, evidence.Disk))
	must(t, err)
	return memory, disk
}

func TestACaptureIsExact(t *testing.T) {
	s := newStandIn(t)
	chunks, err := s.take(t.Context())
	must(t, err)
	memory, disk := files(t, chunks)
	want, err := os.ReadFile(s.Disk)
	if must(t, err); !bytes.Equal(memory, s.ram) || !bytes.Equal(disk, want) {
		t.Errorf("the %d bytes of memory or the %d of the disk are not the VM's", len(memory), len(disk))
	}

	s.MemoryMiB++
	if _, err := s.take(t.Context()); err == nil || !strings.Contains(err.Error(), "cannot tell which part") {
		t.Errorf("with no mapping of the guest's size: got %v", err)
	}
}

func TestAThawAtAnyPointWithholdsTheManifest(t *testing.T) {
	s := newStandIn(t)
	whole, err := s.take(t.Context())
	must(t, err)
	for after := range whole {
		asked := 0
		s.undisturbed = func() error {
			if asked++; asked > after {
				return reconcile.ErrThawed
			}
			return nil
		}
		chunks, err := s.take(t.Context())
		if !errors.Is(err, reconcile.ErrThawed) || slices.ContainsFunc(chunks, func(c *pb.CaptureChunk) bool { return c.GetManifest() != nil }) {
			t.Errorf("thawed after %d of %d chunks: got %d of them, and %v", after, len(whole), len(chunks), err)
		}
	}
}

func TestAStalledReaderPinsNothingOfAVMThatHasGone(t *testing.T) {
	s, gone := newStandIn(t), make(chan struct{})
	session, _ := s.Frozen("s-1")
	session.Gone = gone
	isOpen := func() bool {
		descriptors, err := filepath.Glob("/proc/self/fd/*")
		must(t, err)
		return slices.ContainsFunc(descriptors, func(link string) bool {
			target, _ := os.Readlink(link)
			return target == s.Disk
		})
	}
	_, err := take(t.Context(), session, func(chunk *pb.CaptureChunk) error {
		if chunk.GetExtent().GetFile() != evidence.Disk {
			return nil
		}
		if !isOpen() {
			t.Fatal("the disk is not open while it is sent")
		}
		close(gone)
		testkit.Eventually(t, func() error {
			if isOpen() {
				return errors.New("the disk is still open")
			}
			return nil
		})
		return nil
	})
	if !errors.Is(err, reconcile.ErrEnded) {
		t.Errorf("the capture ended with %v", err)
	}
}

// This is a real QEMU whose memory is a shared file, attached as each of Kata's shims does it. It is not
// Kata, and runs no guest.
func TestQEMUWithSharedMemory(t *testing.T) {
	t.Run("as the Go shim", func(t *testing.T) { captureQEMU(t, "-numa", "node,memdev=ram") })
	t.Run("as runtime-rs", func(t *testing.T) { captureQEMU(t, "-machine", "memory-backend=ram") })
}

func captureQEMU(t *testing.T, option, attachment string) {
	testkit.NeedRoot(t)
	const address, memoryMiB = 0x2000000, 64
	qemu := exec.CommandContext(t.Context(), testkit.NeedCommand(t, "qemu-system-x86_64"), "-nodefaults", "-display", "none", "-S", "-accel", "tcg,tb-size=64",
		"-machine", "q35", "-m", "64M,slots=10,maxmem=1G", "-object", "memory-backend-file,id=ram,size=64M,mem-path=/dev/shm,share=on", option, attachment,
		"-device", "loader,addr=0x2000000,data=0x65636e6564697665,data-len=8")
	must(t, testkit.StartChild(qemu))
	t.Cleanup(func() { _ = qemu.Wait() }) // The test's context has killed it.

	s := newStandIn(t)
	s.VMM, s.MemoryMiB = qemu.Process.Pid, memoryMiB
	testkit.Eventually(t, func() error {
		chunks, err := s.take(t.Context())
		if err != nil {
			return err
		}
		if memory, _ := files(t, chunks); len(memory) != memoryMiB<<20 || bytes.Index(memory, []byte("evidence")) != address {
			return errors.New("what QEMU was told to load is not at its guest-physical address")
		}
		return nil
	})
}
