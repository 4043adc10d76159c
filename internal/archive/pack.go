package archive

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// readFlags keep an open from hanging on a file that has just been swapped for a named pipe.
const readFlags = os.O_RDONLY | syscall.O_NONBLOCK

// Pack writes the file or tree at path as a tar archive, whose top-level entry is the base name of
// the absolute path. It follows path itself if that is a symbolic link, and no link below it. Devices,
// sockets and named pipes in a tree are skipped. After an error the archive has no end, so that
// Unpack cannot take it for whole.
func Pack(w io.Writer, path string) error {
	absolute, err := filepath.Abs(path)
	if err != nil {
		return cannotPack(path, err)
	}
	if absolute == filepath.Dir(absolute) {
		return cannotPack(path, errors.New("the root directory has no name; copy what is inside it"))
	}
	info, err := os.Stat(path)
	if err != nil {
		return cannotPack(path, err)
	}
	p := packer{tar.NewWriter(w)}
	switch name := filepath.Base(absolute); {
	case info.IsDir():
		err = p.addDir(name, func() (*os.Root, error) { return os.OpenRoot(path) })
	case info.Mode().IsRegular():
		err = p.addFile(name, func() (*os.File, error) { return os.OpenFile(path, readFlags, 0) })
	default:
		err = cannotPack(path, errors.New("it is neither a regular file nor a directory"))
	}
	if err != nil {
		return err
	}
	return cannotPack(path, p.tar.Close())
}

func cannotPack(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot pack %q: %w", name, cause(err))
}

type packer struct{ tar *tar.Writer }

func header(kind byte, name string, info fs.FileInfo) *tar.Header {
	return &tar.Header{
		Typeflag: kind,
		Name:     name,
		Mode:     int64(info.Mode().Perm()),
		// The writer would round, which can date a file in the future.
		ModTime: info.ModTime().Truncate(time.Second),
	}
}

func (p packer) addDir(name string, open func() (*os.Root, error)) error {
	if strings.Count(name, "/") >= maxDepth {
		return cannotPack(name, fmt.Errorf("%w: over %d levels deep", ErrLimit, maxDepth))
	}
	dir, err := open()
	if err != nil {
		return cannotPack(name, err)
	}
	defer dir.Close()
	info, children, err := list(dir)
	if err != nil {
		return cannotPack(name, err)
	}
	if err := p.tar.WriteHeader(header(tar.TypeDir, name+"/", info)); err != nil {
		return cannotPack(name, err)
	}
	for _, child := range children {
		// A live tree loses files between the listing and the copy.
		if err := p.addChild(name+"/"+child, dir, child); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func list(dir *os.Root) (fs.FileInfo, []string, error) {
	file, err := dir.Open(".")
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, nil, err
	}
	names, err := file.Readdirnames(0)
	slices.Sort(names)
	return info, names, err
}

func (p packer) addChild(name string, dir *os.Root, child string) error {
	info, err := dir.Lstat(child)
	if err != nil {
		return cannotPack(name, err)
	}
	switch info.Mode().Type() {
	case 0:
		return p.addFile(name, func() (*os.File, error) { return dir.OpenFile(child, readFlags, 0) })
	case fs.ModeDir:
		return p.addDir(name, func() (*os.Root, error) { return dir.OpenRoot(child) })
	case fs.ModeSymlink:
		link := header(tar.TypeSymlink, name, info)
		if link.Linkname, err = dir.Readlink(child); err != nil {
			return cannotPack(name, err)
		}
		return cannotPack(name, p.tar.WriteHeader(link))
	default:
		return nil
	}
}

// addFile copies as much as the file held when it was opened.
func (p packer) addFile(name string, open func() (*os.File, error)) error {
	file, err := open()
	if err != nil {
		return cannotPack(name, err)
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return cannotPack(name, err)
	}
	entry := header(tar.TypeReg, name, info)
	entry.Size = info.Size()
	if err := p.tar.WriteHeader(entry); err != nil {
		return cannotPack(name, err)
	}
	if _, err = io.CopyN(p.tar, file, entry.Size); errors.Is(err, io.EOF) {
		err = errors.New("it shrank while it was read")
	}
	return cannotPack(name, err)
}
