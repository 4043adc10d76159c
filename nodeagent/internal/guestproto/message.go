package guestproto

import (
	"io/fs"
	"math"
	"time"
)

// Version is the newest version of the protocol that this build speaks.
const Version = 1

// Op names what a call asks for.
type Op string

// The operations of version 1.
const (
	OpPing       Op = "ping"
	OpSetClock   Op = "set_clock"
	OpRehearse   Op = "rehearse"
	OpRun        Op = "run"
	OpStart      Op = "start"
	OpAttach     Op = "attach"
	OpWriteStdin Op = "write_stdin"
	OpSignal     Op = "signal"
	OpResize     Op = "resize"
	OpWait       Op = "wait"
	OpUpload     Op = "upload"
	OpDownload   Op = "download"
	OpDial       Op = "dial"

	OpListProcesses Op = "list_processes"
	OpReadFile      Op = "read_file"
	OpWriteFile     Op = "write_file"
	OpStatFile      Op = "stat_file"
	OpListDirectory Op = "list_directory"
	OpMakeDirectory Op = "make_directory"
	OpMoveFile      Op = "move_file"
	OpRemoveFile    Op = "remove_file"
)

// AtEnd is the offset of an OpWriteStdin that follows all earlier input.
const AtEnd = math.MaxUint64

// Request opens a call. Each operation reads only the fields it needs.
type Request struct {
	Version int       `json:"version"`
	Op      Op        `json:"op"`
	Time    time.Time `json:"time,omitzero"`
	Binding Binding   `json:"binding,omitzero"`
	Process Process   `json:"process,omitzero"`
	ID      string    `json:"id,omitzero"`
	Offset  uint64    `json:"offset,omitzero"`
	Close   bool      `json:"close,omitzero"`
	Signal  int       `json:"signal,omitzero"`
	Size    Size      `json:"size,omitzero"`
	Path    string    `json:"path,omitzero"`
	Port    uint16    `json:"port,omitzero"`

	User        string `json:"user,omitzero"`
	Depth       uint32 `json:"depth,omitzero"`
	Destination string `json:"destination,omitzero"`
}

// Result ends a call.
type Result struct {
	Error *Error `json:"error,omitzero"`
	// ExitCode answers OpRun, OpRehearse, OpAttach and OpWait.
	ExitCode *uint8 `json:"exit_code,omitzero"`
	// PID answers OpStart. It is zero if the command could not be run.
	PID uint32 `json:"pid,omitzero"`
}

// Binding makes a booted VM one session's, and gives the defaults of all its processes.
type Binding struct {
	Hostname string `json:"hostname,omitzero"`
	// Env holds K=V entries, of which the later wins.
	Env []string `json:"env,omitzero"`
	// User is "name", "uid", "name:group" or "uid:gid"; root if empty.
	User string `json:"user,omitzero"`
	// Workdir is created if it is missing; "/" if empty.
	Workdir string `json:"workdir,omitzero"`
	Files   []File `json:"files,omitzero"`
	// CA is a certificate, in PEM, that the guest's tools must trust.
	CA []byte `json:"ca,omitzero"`
}

// File is written, with any missing parents, as the property of the binding's user.
type File struct {
	// Path is absolute.
	Path    string `json:"path"`
	Content []byte `json:"content,omitzero"`
	// Mode holds permission bits; 0644 if zero.
	Mode uint32 `json:"mode,omitzero"`
}

// Process says what to run. Env is added to the binding's; User and Workdir replace the binding's.
type Process struct {
	// ID is up to MaxIDBytes letters, digits, "-" and "_".
	ID      string   `json:"id"`
	Argv    []string `json:"argv"`
	Env     []string `json:"env,omitzero"`
	User    string   `json:"user,omitzero"`
	Workdir string   `json:"workdir,omitzero"`
	// Stdin keeps standard input open for OpWriteStdin.
	Stdin bool `json:"stdin,omitzero"`
	// Terminal runs the process on a terminal, where all output is stdout.
	Terminal *Size `json:"terminal,omitzero"`
	// Timeout, unless it is zero, is how long the process may run before its group is killed.
	Timeout time.Duration `json:"timeout,omitzero"`
	// DropUnread keeps the process from waiting for a reader who is not there, except briefly for the first.
	DropUnread bool `json:"drop_unread,omitzero"`
}

// Running is an item of OpListProcesses. Its Argv, Workdir and Env have MaxListedBytes at most.
type Running struct {
	Process
	PID uint32 `json:"pid"`
	// Unread is the offset of the first output that no reader has been sent.
	Unread uint64 `json:"unread,omitzero"`
}

// FileInfo is the item of the calls on files. For a link, all but Path and LinkTarget are of what it
// leads to, if anything.
type FileInfo struct {
	Path             string      `json:"path"`
	Mode             fs.FileMode `json:"mode"`
	Size             uint64      `json:"size"`
	Owner            string      `json:"owner"`
	Group            string      `json:"group"`
	ModifiedUnixNano int64       `json:"modified"`
	LinkTarget       string      `json:"link_target,omitzero"`
}

// Size is the size of a terminal.
type Size struct {
	Rows    uint16 `json:"rows"`
	Columns uint16 `json:"columns"`
}

// Output is a piece of what a process wrote.
type Output struct {
	// Offset is where Data begins, counted over stdout and stderr together.
	Offset uint64
	Stderr bool
	Data   []byte
}
