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
)

// maxNameBytes bounds the name of an entry, as PATH_MAX does.
const maxNameBytes = 4096

// Options restrict what Unpack accepts, and say whose the result is.
type Options struct {
	// Name, if set, is the only top-level name accepted. Without it, an archive that is unpacked into
	// a directory chooses which entry of that directory it replaces.
	Name string
	// Owner, if set, owns everything that is created.
	Owner *Owner
	// MaxBytes bounds the size of all files together. Zero is no limit.
	MaxBytes int64
	// MaxEntries bounds the number of entries, counting directories that are only implied. Zero is no limit.
	MaxEntries int64
}

// Owner is a Unix user and group.
type Owner struct{ UID, GID int }

// Unpack extracts an archive as `cp -r` would copy its one top-level entry: into dest if that is a
// directory, otherwise as dest.
//
// Nothing outside that target is created or changed, and nothing is written through a symbolic link.
// Existing directories keep their owner and mode. Each file appears whole or not at all, so after an
// error some files may be new and the others are as they were. Set-id bits, devices and named pipes
// are dropped. Unpack stops reading at the end of the archive.
func Unpack(r io.Reader, dest string, o Options) error {
	u := unpacker{Options: o, dest: dest, tree: tree{owner: o.Owner}}
	err := u.run(tar.NewReader(endless{r}))
	if closeErr := u.tree.close(); err == nil {
		err = cause(closeErr)
	}
	if err != nil {
		return fmt.Errorf("cannot unpack to %q: %w", dest, err)
	}
	return nil
}

var errTruncated = fmt.Errorf("%w: it is cut short (%w)", ErrInvalid, io.ErrUnexpectedEOF)

// endless turns the end of the stream into an error. A whole archive is never read that far, while
// archive/tar takes one that is cut between two entries for whole.
type endless struct{ io.Reader }

func (r endless) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	switch {
	case !errors.Is(err, io.EOF):
		return n, err
	case n > 0:
		return n, nil
	default:
		return 0, errTruncated
	}
}

type unpacker struct {
	Options
	dest string
	tree tree

	// target is what the top-level entry is called on disk. It is empty until the first entry, from
	// when Name is set too.
	target string

	bytes, entries int64
}

func (u *unpacker) run(archive *tar.Reader) error {
	for {
		entry, err := archive.Next()
		switch {
		case errors.Is(err, io.EOF) && u.target == "":
			return fmt.Errorf("%w: it is empty", ErrInvalid)
		case errors.Is(err, io.EOF):
			return nil
		case errors.Is(err, tar.ErrHeader), errors.Is(err, tar.ErrFieldTooLong), errors.Is(err, tar.ErrInsecurePath):
			return fmt.Errorf("%w: %w", ErrInvalid, err)
		case err != nil:
			return err
		}
		if err := u.add(entry, archive); err != nil {
			return fmt.Errorf("entry %.200q: %w", entry.Name, cause(err))
		}
	}
}

func (u *unpacker) add(entry *tar.Header, content io.Reader) error {
	if err := u.count(1, entry.Size); err != nil || entry.Typeflag == tar.TypeXGlobalHeader {
		return err
	}
	path, err := u.split(entry.Name)
	if err != nil {
		return err
	}
	isDir := entry.Typeflag == tar.TypeDir
	isFile := entry.Typeflag == tar.TypeReg || entry.Typeflag == tar.TypeGNUSparse
	if len(path) == 1 && !isDir && !isFile {
		// A link in the target's place would send a later copy to wherever the archive likes.
		return fmt.Errorf("%w: the top-level entry is neither a regular file nor a directory", ErrInvalid)
	}
	if u.target == "" {
		if err := u.begin(path[0], isDir || len(path) > 1); err != nil {
			return err
		}
	}
	path[0] = u.target

	parents, name := path[:len(path)-1], path[len(path)-1]
	if err := u.count(u.tree.missing(parents), 0); err != nil {
		return err
	}
	if isDir {
		return u.tree.addDir(path, attributesOf(entry))
	}
	if err := u.tree.enter(parents); err != nil {
		return err
	}
	switch {
	case isFile:
		return u.tree.addFile(name, attributesOf(entry), content)
	case entry.Typeflag == tar.TypeSymlink:
		return u.tree.addSymlink(name, entry.Linkname)
	case entry.Typeflag == tar.TypeLink:
		original, err := u.split(entry.Linkname)
		if err != nil {
			return fmt.Errorf("hard link to %.200q: %w", entry.Linkname, err)
		}
		return u.tree.addHardLink(name, original[1:])
	default:
		return nil
	}
}

func (u *unpacker) count(entries, bytes int64) error {
	if u.MaxEntries > 0 && entries > u.MaxEntries-u.entries {
		return fmt.Errorf("%w: over %d entries", ErrLimit, u.MaxEntries)
	}
	if u.MaxBytes > 0 && bytes > u.MaxBytes-u.bytes {
		return fmt.Errorf("%w: over %d bytes", ErrLimit, u.MaxBytes)
	}
	u.entries += entries
	u.bytes += max(bytes, 0) // A directory may claim any size.
	return nil
}

// split returns the elements of a name, which must be the top-level entry's or lie below it.
func (u *unpacker) split(name string) ([]string, error) {
	if len(name) > maxNameBytes {
		return nil, fmt.Errorf("%w: a name is over %d bytes", ErrLimit, maxNameBytes)
	}
	path := slices.DeleteFunc(strings.Split(name, "/"), func(s string) bool { return s == "" || s == "." })
	switch {
	case !filepath.IsLocal(name) || slices.Contains(path, ".."):
		return nil, fmt.Errorf(`%w: the name is absolute or contains ".."`, ErrInvalid)
	case len(path) == 0:
		return nil, fmt.Errorf(`%w: the top-level entry needs a name other than "."`, ErrInvalid)
	case u.Name != "" && path[0] != u.Name:
		return nil, fmt.Errorf("%w: the only top-level entry must be %.200q", ErrInvalid, u.Name)
	case len(path) > maxDepth:
		return nil, fmt.Errorf("%w: over %d levels deep", ErrLimit, maxDepth)
	}
	return path, nil
}

// begin decides where the top-level entry goes.
func (u *unpacker) begin(top string, isDir bool) error {
	parent, target := u.dest, top
	switch info, err := os.Stat(u.dest); {
	case err == nil && info.IsDir():
	case err != nil && !errors.Is(err, fs.ErrNotExist), u.dest == "":
		return err
	case !isDir && os.IsPathSeparator(u.dest[len(u.dest)-1]):
		return err // Only a directory can be given a name that ends in a slash.
	default:
		dest := filepath.Clean(u.dest)
		parent, target = filepath.Dir(dest), filepath.Base(dest)
	}
	u.Name, u.target = top, target
	return u.tree.open(parent)
}
