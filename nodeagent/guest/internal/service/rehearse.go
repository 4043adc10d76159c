package service

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"

	"github.com/bulkhead-fleet/bulkhead/internal/archive"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// maxReadAhead bounds what a rehearsal reads of one file.
const maxReadAhead = 8 << 20

// rehearse takes the steps of a bind in a directory that it then removes, and reads what most sessions
// begin with. The first time is by far the slowest: caches are empty, and an emulator has yet to translate the code.
func (s *service) rehearse(spec guestproto.Binding) error {
	dir, err := os.MkdirTemp(s.etc, ".bulkhead-")
	if err != nil {
		return err
	}
	_, _ = s.accounts.lookup(spec.User)
	b := &binding{owner: &archive.Owner{UID: os.Getuid(), GID: os.Getgid()}}
	etc := filepath.Join(dir, "etc")
	err = errors.Join(
		b.writeFile(guestproto.File{Path: filepath.Join(etc, systemBundles[0]), Content: []byte("roots")}),
		trust(etc, spec.CA),
		os.RemoveAll(dir),
	)
	for _, name := range systemBundles {
		readAhead(filepath.Join(s.etc, name))
	}
	readAhead("/bin/sh")
	runtime.GC()
	return err
}

func readAhead(path string) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return
	}
	if file, err := os.Open(path); err == nil {
		defer file.Close()
		_, _ = io.CopyN(io.Discard, file, maxReadAhead)
	}
}
