package service

import (
	"cmp"
	"errors"
	"os"
	"syscall"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// stdio is a process's standard streams. Our ends honour deadlines, and any of them may be nil.
type stdio struct {
	stdin, stdout, stderr *os.File
	// theirs are the child's descriptors 0, 1 and 2.
	theirs [3]*os.File
}

func openStdio(spec guestproto.Process, user account) (*stdio, error) {
	s := &stdio{}
	var err error
	if spec.Terminal != nil {
		err = s.openTerminal(*spec.Terminal)
	} else {
		err = s.openPipes()
	}
	if err != nil {
		s.close()
		return nil, err
	}
	if user.uid == 0 {
		return s, nil
	}
	for _, file := range s.theirs {
		// Only the owner can open /dev/stdout and its like. Most programs do without.
		_ = file.Chown(int(user.uid), -1)
	}
	return s, nil
}

func (s *stdio) openPipes() error {
	const reading, writing = 0, 1
	var errs [3]error
	s.stdin, s.theirs[0], errs[0] = openPipe(writing)
	s.stdout, s.theirs[1], errs[1] = openPipe(reading)
	s.stderr, s.theirs[2], errs[2] = openPipe(reading)
	return cmp.Or(errs[:]...)
}

// openPipe has only our end polled. With os.Pipe the child's would be too, and would have to be changed back.
func openPipe(ourEnd int) (ours, theirs *os.File, _ error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, nil, os.NewSyscallError("pipe2", err)
	}
	_, err := unix.FcntlInt(uintptr(ends[ourEnd]), unix.F_SETFL, unix.O_NONBLOCK)
	return os.NewFile(uintptr(ends[ourEnd]), "pipe"), os.NewFile(uintptr(ends[1-ourEnd]), "pipe"), err
}

func (s *stdio) openTerminal(size guestproto.Size) error {
	master, tty, err := pty.Open()
	if err != nil {
		return err
	}
	defer master.Close()
	s.theirs = [3]*os.File{tty, tty, tty}
	// Each direction gets its own descriptor, so that it can be closed alone, as with pipes.
	if s.stdin, err = pollableCopy(master); err != nil {
		return err
	}
	if s.stdout, err = pollableCopy(master); err != nil {
		return err
	}
	return setSize(s.stdin, size)
}

// pollableCopy undoes package pty's switch to blocking mode, in which deadlines do nothing.
func pollableCopy(file *os.File) (*os.File, error) {
	fd := -1
	err := control(file, func(original int) (err error) {
		if err = unix.SetNonblock(original, true); err == nil {
			fd, err = unix.FcntlInt(uintptr(original), unix.F_DUPFD_CLOEXEC, 0)
		}
		return err
	})
	return os.NewFile(uintptr(fd), file.Name()), err
}

func (s *stdio) procAttr(c command, terminal bool) *syscall.ProcAttr {
	return &syscall.ProcAttr{
		Dir:   c.dir,
		Env:   c.env,
		Files: []uintptr{s.theirs[0].Fd(), s.theirs[1].Fd(), s.theirs[2].Fd()},
		Sys:   &syscall.SysProcAttr{Setsid: true, Setctty: terminal, Credential: c.account.credential()},
	}
}

func (s *stdio) closeTheirs() { closeFiles(s.theirs[:]...) }

func (s *stdio) close() {
	s.closeTheirs()
	closeFiles(s.stdin, s.stdout, s.stderr)
}

// closeFiles accepts files that are nil or closed.
func closeFiles(files ...*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

func setSize(terminal *os.File, size guestproto.Size) error {
	return control(terminal, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Columns})
	})
}

// control lends out a descriptor without making it blocking, as File.Fd may. It fails with
// os.ErrClosed if the file is closed.
func control(file *os.File, use func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	if raw.Control(func(fd uintptr) { err = use(int(fd)) }) != nil {
		return os.ErrClosed
	}
	return err
}

// terminalBytes is more than the kernel buffers for a terminal.
const terminalBytes = 128 << 10

// readBuffered hands emit what a pipe or terminal holds now, without waiting for more. It stops after
// one buffer's worth, since something may be refilling it.
func readBuffered(file *os.File, buffer []byte, emit func([]byte)) {
	_ = control(file, func(fd int) error {
		left, err := unix.FcntlInt(uintptr(fd), unix.F_GETPIPE_SZ, 0)
		if err != nil {
			left = terminalBytes
		}
		for left > 0 {
			n, err := unix.Read(fd, buffer)
			if errors.Is(err, unix.EINTR) {
				continue
			}
			if n <= 0 {
				break
			}
			emit(buffer[:n])
			left -= n
		}
		return nil
	})
}
