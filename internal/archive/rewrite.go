package archive

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"time"
)

// Rewrite copies what a hostile archive holds, and nothing else of it. A lone file becomes its content.
// A directory becomes a new archive, in which each entry follows its own directory and no name comes
// twice, so that no tool can be made to write through a link. Options.Name must be set.
func Rewrite(w io.Writer, r io.Reader, o Options) (isDir bool, err error) {
	u, in := unpacker{Options: o}, tar.NewReader(endless{r})
	entry, err := in.Next()
	if err != nil {
		return false, errors.Join(ErrInvalid, err)
	}
	if entry.Typeflag == tar.TypeDir {
		return true, u.rewriteTree(tar.NewWriter(w), in, entry)
	}
	if entry.Typeflag != tar.TypeReg || entry.Name != o.Name {
		return false, fmt.Errorf("%w: it must begin with the file or directory %.200q", ErrInvalid, o.Name)
	}
	if err := u.count(1, entry.Size); err != nil {
		return false, err
	}
	if _, err := io.Copy(w, in); err != nil {
		return false, err
	}
	if _, err := in.Next(); !errors.Is(err, io.EOF) {
		return false, errors.Join(fmt.Errorf("%w: it does not end after its one file", ErrInvalid), err)
	}
	return false, nil
}

func (u *unpacker) rewriteTree(out *tar.Writer, in *tar.Reader, entry *tar.Header) error {
	isDir := map[string]bool{"": true} // by name, for every entry so far
	for {
		plain, err := u.plainHeader(entry, isDir)
		if err != nil {
			return err
		}
		if err := out.WriteHeader(plain); err != nil {
			return err
		}
		if _, err := io.CopyN(out, in, plain.Size); err != nil {
			return err
		}
		if entry, err = in.Next(); errors.Is(err, io.EOF) {
			return out.Close()
		} else if err != nil {
			return errors.Join(ErrInvalid, err)
		}
	}
}

// plainHeader accepts only what Pack writes.
func (u *unpacker) plainHeader(entry *tar.Header, isDir map[string]bool) (*tar.Header, error) {
	if err := u.count(1, entry.Size); err != nil {
		return nil, err
	}
	path, err := u.split(entry.Name)
	if err != nil {
		return nil, err
	}
	name, parent := strings.Join(path, "/"), strings.Join(path[:len(path)-1], "/")
	if _, repeated := isDir[name]; repeated || !isDir[parent] {
		return nil, fmt.Errorf("%w: an entry comes twice, or is not in a directory", ErrInvalid)
	}
	isDir[name] = entry.Typeflag == tar.TypeDir

	plain := &tar.Header{Typeflag: entry.Typeflag, Name: name, Mode: entry.Mode & int64(fs.ModePerm), ModTime: entry.ModTime.Truncate(time.Second)}
	switch {
	case entry.Typeflag == tar.TypeDir:
		plain.Name += "/"
	case entry.Typeflag == tar.TypeReg:
		plain.Size = entry.Size
	case entry.Typeflag == tar.TypeSymlink && len(entry.Linkname) <= maxNameBytes:
		plain.Linkname = entry.Linkname
	default:
		return nil, fmt.Errorf("%w: an entry is not a file, a directory or a symbolic link", ErrInvalid)
	}
	return plain, nil
}
