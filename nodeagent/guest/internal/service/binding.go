package service

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/bulkhead-fleet/bulkhead/internal/archive"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// binding holds the defaults of every process and copy. It never changes.
type binding struct {
	hostname string
	env      []string
	user     string
	owner    *archive.Owner
	workdir  string
}

func (s *service) defaults() *binding {
	s.bindMu.Lock()
	defer s.bindMu.Unlock()
	return cmp.Or(s.binding, &binding{workdir: "/"})
}

// bind may be tried again after it has failed: each of its steps can be repeated.
func (s *service) bind(spec guestproto.Binding) error {
	s.bindMu.Lock()
	defer s.bindMu.Unlock()
	if s.binding != nil {
		return nil
	}
	if err := checkEnv(spec.Env); err != nil {
		return err
	}
	account, err := s.accounts.lookup(spec.User)
	if err != nil {
		return invalid("%v", err)
	}
	b := &binding{
		hostname: spec.Hostname,
		env:      spec.Env,
		user:     spec.User,
		owner:    account.owner(),
		workdir:  filepath.Join("/", spec.Workdir),
	}
	if err := s.setHostname(spec.Hostname); err != nil {
		return err
	}
	if err := s.addCA(spec.CA); err != nil {
		return invalid("cannot add the session's CA to the image's roots: %v", err)
	}
	if err := b.makeDirs(b.workdir); err != nil {
		return invalid("cannot create the working directory %q: %v", b.workdir, err)
	}
	for _, file := range spec.Files {
		if err := b.writeFile(file); err != nil {
			return invalid("cannot write the file %q: %v", file.Path, err)
		}
	}
	s.trust.close()
	s.binding, s.trust = b, nil
	return nil
}

func (s *service) addCA(ca []byte) error {
	if len(ca) == 0 {
		return nil
	}
	if err := s.openTrust(); err != nil {
		return err
	}
	return s.trust.add(ca)
}

func (s *service) openTrust() (err error) {
	if s.trust == nil {
		s.trust, err = openTrustStore(s.etc)
	}
	return err
}

func (s *service) setHostname(name string) error {
	if !s.Init || s.SharedKernel || name == "" {
		return nil
	}
	if err := syscall.Sethostname([]byte(name)); err != nil {
		return invalid("cannot set the host name %q: %v", name, err)
	}
	writeHostname(s.etc, name)
	return nil
}

// writeHostname is for programs such as sudo, which look up the host's own name. The others run without these files.
func writeHostname(etc, name string) {
	_ = overwrite(filepath.Join(etc, "hostname"), []byte(name+"\n"))
	_ = writePlain(filepath.Join(etc, "hosts"), os.O_APPEND, []byte("127.0.1.1 "+name+"\n"))
}

func checkEnv(env []string) error {
	for i, entry := range env {
		// The entry may be a secret, so the error does not quote it.
		if strings.IndexByte(entry, '=') < 1 || strings.ContainsRune(entry, 0) {
			return invalid("cannot use entry %d of the environment: it must be NAME=VALUE, without NUL bytes", i+1)
		}
	}
	return nil
}

// resolve starts a relative path at the workdir. It does not clean the path, in which a final slash
// or a ".." after a link has a meaning.
func (b *binding) resolve(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return strings.TrimSuffix(b.workdir, "/") + "/" + path
}

// makeDirs creates what is missing of an absolute path, and gives only that to the user.
func (b *binding) makeDirs(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		return fmt.Errorf("%s is not a directory", path)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := b.makeDirs(filepath.Dir(path)); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o755); err != nil {
		// Another call may just have made it.
		if info, _ := os.Stat(path); info != nil && info.IsDir() {
			return nil
		}
		return err
	}
	return os.Chown(path, b.owner.UID, b.owner.GID)
}

func (b *binding) writeFile(file guestproto.File) error {
	if !filepath.IsAbs(file.Path) {
		return errors.New("the path must be absolute")
	}
	if file.Mode > 0o777 {
		return fmt.Errorf("mode %#o has more than permission bits", file.Mode)
	}
	if err := b.makeDirs(filepath.Dir(file.Path)); err != nil {
		return err
	}
	if info, err := os.Stat(file.Path); err == nil && !info.Mode().IsRegular() {
		return errors.New("it exists and is not a regular file")
	}
	return replaceFile(file.Path, bytes.NewReader(file.Content), fs.FileMode(cmp.Or(file.Mode, 0o644)), *b.owner)
}

// replaceFile puts a new file in the place of the old, whose other names (busybox has hundreds) keep their content.
func replaceFile(path string, content io.Reader, mode fs.FileMode, owner archive.Owner) error {
	temporary, err := os.CreateTemp(filepath.Dir(path), ".bulkhead-")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(temporary.Name()) }()
	_, err = io.Copy(temporary, content)
	if err := cmp.Or(err, temporary.Chown(owner.UID, owner.GID), temporary.Chmod(mode), temporary.Close()); err != nil {
		return err
	}
	return os.Rename(temporary.Name(), path)
}
