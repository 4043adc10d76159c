// Package archive copies a file or a tree through a tar stream that has one top-level entry.
//
// It keeps regular files, directories and symbolic links, with their permission bits, and the
// modification times of files and directories. Unpack is safe on a hostile stream.
package archive

import (
	"errors"
	"io/fs"
	"os"
)

// maxDepth bounds how deeply directories nest, since each level is held open.
const maxDepth = 256

var (
	// ErrInvalid marks an archive that is malformed, truncated or unsafe.
	ErrInvalid = errors.New("invalid archive")
	// ErrLimit marks an archive that is over a limit.
	ErrLimit = errors.New("archive too large")
)

// cause drops the names from an error of the file system. They are relative to some open directory,
// and unquoted, though a hostile guest may have chosen them.
func cause(err error) error {
	for {
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathErr.Err
		} else if linkErr, ok := errors.AsType[*os.LinkError](err); ok {
			err = linkErr.Err
		} else {
			return err
		}
	}
}
