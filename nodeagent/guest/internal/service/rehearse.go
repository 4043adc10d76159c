package service

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/archive"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// maxReadAhead bounds what a rehearsal reads of one file.
const maxReadAhead = 8 << 20

// rehearse takes the steps of a bind in a directory that it then removes, and reads what most sessions
// begin with. The first time is by far the slowest: caches are empty, and an emulator has yet to translate the code.
func (s *service) rehearse(spec guestproto.Binding) error {
	s.bindMu.Lock()
	defer s.bindMu.Unlock()
	if s.binding != nil {
		return invalid("cannot rehearse in a guest that is bound")
	}
	dir, err := os.MkdirTemp(s.etc, ".bulkhead-")
	if err != nil {
		return err
	}
	_, _ = s.accounts.lookup(spec.User)
	b := &binding{owner: &archive.Owner{UID: os.Getuid(), GID: os.Getgid()}}
	etc := filepath.Join(dir, "etc")
	for _, name := range []string{systemBundles[0], "hostname", "hosts"} {
		err = errors.Join(err, b.writeFile(guestproto.File{Path: filepath.Join(etc, name), Content: []byte("rehearsal")}))
	}
	writeHostname(etc, spec.Hostname)
	store, openErr := openTrustStore(etc)
	err = errors.Join(err, openErr, store.add(spec.CA))
	store.close()
	err = errors.Join(err, checkEnv(spec.Env), os.RemoveAll(dir), s.openTrust())
	_, _ = lookPath("bulkhead-rehearsal", defaultPath, "/")
	readAhead("/bin/sh")
	if s.Init && !s.SharedKernel {
		rehearseSystemCalls()
		// Otherwise the kernel's timers would have it write all this out just as the VM is claimed.
		unix.Sync()
	}
	runtime.GC()
	return err
}

// rehearseSystemCalls makes those of a bind and of a C library's start that nothing here has made yet. They change nothing.
func rehearseSystemCalls() {
	if name, err := os.Hostname(); err == nil {
		_ = unix.Sethostname([]byte(name))
	}
	_, _ = os.Readlink("/proc/self/exe")
	_, _ = unix.Getrandom(make([]byte, 8), unix.GRND_NONBLOCK)
	// Go makes no use of the program break.
	start, _, _ := unix.RawSyscall(unix.SYS_BRK, 0, 0, 0)
	for _, growth := range []uintptr{4 << 10, 128 << 10, 0} {
		_, _, _ = unix.RawSyscall(unix.SYS_BRK, start+growth, 0, 0)
	}
}

// readAhead goes through a private mapping, as loading a program does, but runs none of it.
func readAhead(path string) {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return
	}
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer file.Close()
	pages, err := unix.Mmap(int(file.Fd()), 0, int(min(info.Size(), maxReadAhead)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	if err != nil {
		return
	}
	// The kernel touches the pages, since an I/O error would be a fatal signal if this process did.
	_ = unix.Madvise(pages[:1], unix.MADV_POPULATE_WRITE)
	_ = unix.Madvise(pages, unix.MADV_POPULATE_READ)
	_ = unix.Madvise(pages[:min(len(pages), 2*os.Getpagesize())], unix.MADV_POPULATE_WRITE)
	_ = unix.Mprotect(pages[:1], unix.PROT_READ)
	_ = unix.Munmap(pages)
}
