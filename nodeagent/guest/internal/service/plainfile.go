package service

import (
	"cmp"
	"io/fs"
	"os"
	"syscall"
)

// openPlain is os.OpenFile for a regular file, without the four system calls that try to have it polled.
// Every start waits for a few such files, and under emulation those calls cost as much as the rest.
func openPlain(path string, flags int) (*os.File, error) {
	for {
		switch fd, err := syscall.Open(path, flags|syscall.O_CLOEXEC, 0o644); err { //nolint:errorlint // it is a bare Errno
		case nil:
			return os.NewFile(uintptr(fd), path), nil
		case syscall.EINTR:
		default:
			return nil, &fs.PathError{Op: "open", Path: path, Err: err}
		}
	}
}

// writePlain opens a file for writing with these further flags. A new one can be read by all.
func writePlain(path string, flags int, content []byte) error {
	file, err := openPlain(path, os.O_WRONLY|flags)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return cmp.Or(err, file.Close())
}
