package archive

import (
	"archive/tar"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"time"
)

// tree writes entries to disk. It holds open the directories that lead to the current entry and names
// one element at a time inside the last of them, so no link is followed and memory does not grow with
// the archive.
type tree struct {
	owner *Owner
	// parent holds the target. Only the target's own name is ever changed in it.
	parent *os.Root
	// stack begins with the target, if that is a directory.
	stack []directory
}

type directory struct {
	name string
	root *os.Root
	// pending is applied on leaving, since writing needs access and changes the time. It is nil for a
	// directory that was there before.
	pending *attributes
}

type attributes struct {
	mode    fs.FileMode
	modTime time.Time
}

func attributesOf(entry *tar.Header) attributes {
	return attributes{mode: fs.FileMode(entry.Mode).Perm(), modTime: entry.ModTime}
}

func (a attributes) apply(dir *os.Root, name string) error {
	if err := dir.Chtimes(name, time.Time{}, a.modTime); err != nil {
		return err
	}
	return dir.Chmod(name, a.mode)
}

func (t *tree) open(parent string) (err error) {
	t.parent, err = os.OpenRoot(parent)
	return err
}

func (t *tree) close() error {
	if t.parent == nil {
		return nil
	}
	defer t.parent.Close()
	return t.leave(0)
}

func (t *tree) current() *os.Root {
	if len(t.stack) == 0 {
		return t.parent
	}
	return t.stack[len(t.stack)-1].root
}

// shared returns how many leading elements of path are open.
func (t *tree) shared(path []string) int {
	n := 0
	for n < len(path) && n < len(t.stack) && t.stack[n].name == path[n] {
		n++
	}
	return n
}

// missing returns how many directories entering path may create.
func (t *tree) missing(path []string) int64 { return int64(len(path) - t.shared(path)) }

// enter makes path the current directory, and creates what is missing of it.
func (t *tree) enter(path []string) error {
	depth := t.shared(path)
	if err := t.leave(depth); err != nil {
		return err
	}
	for _, name := range path[depth:] {
		if err := t.descend(name); err != nil {
			return err
		}
	}
	return nil
}

func (t *tree) descend(name string) error {
	next := directory{name: name}
	info, err := t.current().Lstat(name)
	if errors.Is(err, fs.ErrNotExist) {
		next.pending = &attributes{mode: 0o755}
		if err = t.current().Mkdir(name, 0o700); err == nil {
			err = t.own(name)
		}
	} else if err == nil && !info.IsDir() {
		err = errors.New("a file or link is in the place of a directory")
	}
	if err != nil {
		return err
	}
	if next.root, err = t.current().OpenRoot(name); err != nil {
		return err
	}
	t.stack = append(t.stack, next)
	return nil
}

// leave finishes and closes the directories beyond depth.
func (t *tree) leave(depth int) (err error) {
	for ; len(t.stack) > depth; t.stack = t.stack[:len(t.stack)-1] {
		dir := t.stack[len(t.stack)-1]
		if dir.pending != nil {
			err = cmp.Or(err, dir.pending.apply(dir.root, "."))
		}
		err = cmp.Or(err, dir.root.Close())
	}
	return err
}

func (t *tree) own(name string) error {
	if t.owner == nil {
		return nil
	}
	return t.current().Lchown(name, t.owner.UID, t.owner.GID)
}

func (t *tree) addDir(path []string, a attributes) error {
	if err := t.enter(path); err != nil {
		return err
	}
	if pending := t.stack[len(t.stack)-1].pending; pending != nil {
		*pending = a
	}
	return nil
}

func (t *tree) addFile(name string, a attributes, content io.Reader) error {
	return t.replace(name, func(temporary string) error {
		file, err := t.current().OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		_, err = io.Copy(file, content)
		if err := cmp.Or(err, file.Close()); err != nil {
			return err
		}
		if err := a.apply(t.current(), temporary); err != nil {
			return err
		}
		return t.own(temporary)
	})
}

func (t *tree) addSymlink(name, target string) error {
	return t.replace(name, func(temporary string) error {
		if err := t.current().Symlink(target, temporary); err != nil {
			return err
		}
		return t.own(temporary)
	})
}

// addHardLink links to original, a path inside the target.
func (t *tree) addHardLink(name string, original []string) error {
	return t.replace(name, func(temporary string) error {
		var path string
		for _, dir := range t.stack[1:] {
			path = filepath.Join(path, dir.name)
		}
		return t.stack[0].root.Link(filepath.Join(original...), filepath.Join(path, temporary))
	})
}

// replace has create make an entry under a temporary name, and then moves that to name.
func (t *tree) replace(name string, create func(temporary string) error) error {
	dir := t.current()
	if info, err := dir.Lstat(name); err == nil && !info.Mode().IsRegular() {
		// A target such as /dev/null or the link /dev/stdout was not meant to be replaced.
		if info.Mode().Type() != fs.ModeSymlink || dir == t.parent {
			return errors.New("it would replace something that is not a regular file")
		}
	}
	temporary := ".bulkhead-" + strconv.FormatUint(rand.Uint64(), 36)
	err := create(temporary)
	if err == nil {
		err = dir.Rename(temporary, name)
	}
	_ = dir.Remove(temporary) // Even a rename that succeeds leaves it, if both names are one file.
	return err
}
