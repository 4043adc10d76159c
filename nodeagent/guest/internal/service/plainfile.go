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
		switch fd, err := syscall.Open(path, flags|syscall.O_CLOEXEC, 0o644); err {
		case nil:
			return os.NewFile(uintptr(fd), path), nil
		case syscall.EINTR:
		default:
			return nil, &fs.PathError{Op: "open", Path: path, Err: err}
		}
	}
}

// writePlain opens a file that exists for writing, with these further flags.
func writePlain(path string, flags int, content []byte) error {
	file, err := openPlain(path, os.O_WRONLY|flags)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return cmp.Or(err, file.Close())
}

// overwrite does not empty the file first, which would have ext4 write it to the disk at once.
// It refuses a link, and does not wait for a pipe.
func overwrite(path string, content []byte) error {
	file, err := openPlain(path, os.O_WRONLY|os.O_CREATE|syscall.O_NOFOLLOW|syscall.O_NONBLOCK)
	if err != nil {
		return err
	}
	old, err := file.Stat()
	if err == nil {
		_, err = file.WriteAt(content, 0)
	}
	if err == nil && old.Size() > int64(len(content)) {
		err = file.Truncate(int64(len(content)))
	}
	return cmp.Or(err, file.Close())
}
