package service

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// fileCall is a call on one path. It runs as root: its user only owns what it makes, and says where "~" is.
type fileCall struct {
	*call
	*binding
	// path is absolute and clean.
	path          string
	home          string
	users, groups []record
}

func (s *service) withPath(c *call, verb string, handle func(*fileCall) error) error {
	if c.Path == "" {
		return invalid("cannot %s a file without a path", verb)
	}
	b := *s.defaults()
	account, err := s.accounts.lookup(cmp.Or(c.User, b.user))
	if err != nil {
		return invalid("%v", err)
	}
	b.owner = account.owner()
	f := &fileCall{call: c, binding: &b, home: account.home}
	f.path = f.locate(c.Path)
	// An id without a name is shown as its number.
	f.users, _ = s.accounts.read("passwd", 6)
	f.groups, _ = s.accounts.read("group", 4)
	if err := handle(f); err != nil {
		if failure, ok := errors.AsType[*fs.PathError](err); ok {
			err = failure.Err
		}
		return fmt.Errorf("cannot %s %q: %w", verb, f.path, err)
	}
	return nil
}

func (f *fileCall) locate(path string) string {
	return filepath.Clean(f.resolve(expandHome(path, f.home)))
}

func expandHome(path, home string) string {
	if path == "~" || strings.HasPrefix(path, "~/") {
		return home + path[1:]
	}
	return path
}

func readFile(f *fileCall) error {
	f.watch()
	// Opening a named pipe would otherwise wait for its other end.
	file, err := os.OpenFile(f.path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return cmp.Or(err, errNotRegular)
	}
	_, err = io.Copy(guestproto.DataWriter(f.send), file)
	return err
}

var errNotRegular = invalid("it is not a regular file")

// writeFile follows a link, and keeps the mode and owner of a file that exists.
func writeFile(f *fileCall) error {
	path, mode, owner := f.path, fs.FileMode(0o644), *f.owner
	if info, err := os.Stat(path); err == nil {
		if !info.Mode().IsRegular() {
			return errNotRegular
		}
		if path, err = filepath.EvalSymlinks(path); err != nil {
			return err
		}
		stat := info.Sys().(*syscall.Stat_t)
		mode, owner.UID, owner.GID = info.Mode().Perm(), int(stat.Uid), int(stat.Gid)
	}
	if err := f.makeDirs(filepath.Dir(path)); err != nil {
		return err
	}
	if err := replaceFile(path, f.call, mode, owner); err != nil {
		return err
	}
	return statFile(f)
}

func statFile(f *fileCall) error {
	info, err := f.describe(f.path)
	if errors.Is(err, syscall.ENOTDIR) {
		return syscall.ENOENT
	}
	if err != nil {
		return err
	}
	return f.sendItems(func(send func(any) error) error { return send(info) })
}

func makeDirectory(f *fileCall) error {
	if info, err := os.Stat(f.path); err == nil && info.IsDir() {
		return guestproto.Errorf(guestproto.CodeExists, "it exists")
	}
	if err := f.makeDirs(f.path); err != nil {
		return err
	}
	return statFile(f)
}

func moveFile(f *fileCall) error {
	if f.Destination == "" {
		return invalid("there is no destination")
	}
	moved := *f
	moved.path = f.locate(f.Destination)
	if _, err := os.Lstat(f.path); err != nil {
		return err
	}
	if err := f.makeDirs(filepath.Dir(moved.path)); err != nil {
		return err
	}
	if err := os.Rename(f.path, moved.path); err != nil {
		return err
	}
	return statFile(&moved)
}

func removeFile(f *fileCall) error {
	if f.path == "/" {
		return invalid("it is the root directory")
	}
	return os.RemoveAll(f.path)
}

func listDirectory(f *fileCall) error {
	f.watch()
	if info, err := os.Stat(f.path); err != nil || !info.IsDir() {
		return cmp.Or(err, invalid("it is not a directory"))
	}
	return f.sendItems(func(send func(any) error) error { return f.walk(f.path, max(f.Depth, 1), send) })
}

// walk follows no link, and passes over what vanishes under it.
func (f *fileCall) walk(dir string, depth uint32, send func(any) error) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		info, err := f.describe(filepath.Join(dir, entry.Name()))
		if err == nil {
			err = send(info)
		}
		if err == nil && entry.IsDir() && depth > 1 {
			err = f.walk(filepath.Join(dir, entry.Name()), depth-1, send)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func (f *fileCall) describe(path string) (guestproto.FileInfo, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return guestproto.FileInfo{}, err
	}
	described := guestproto.FileInfo{Path: path}
	if info.Mode().Type() == fs.ModeSymlink {
		if described.LinkTarget, err = os.Readlink(path); err != nil {
			return guestproto.FileInfo{}, err
		}
		if target, err := os.Stat(path); err == nil {
			info = target
		}
	}
	stat := info.Sys().(*syscall.Stat_t)
	described.Mode, described.Size, described.ModifiedUnixNano = info.Mode(), uint64(info.Size()), info.ModTime().UnixNano()
	described.Owner, described.Group = nameOf(f.users, stat.Uid), nameOf(f.groups, stat.Gid)
	return described, nil
}

func nameOf(records []record, id uint32) string {
	for _, r := range records {
		if r.id == id {
			return r.fields[0]
		}
	}
	return strconv.FormatUint(uint64(id), 10)
}
