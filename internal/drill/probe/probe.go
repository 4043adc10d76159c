// Package probe is the part of a drill that runs in the guest. It is built into bulkhead-guest, so it
// needs nothing of the image. It only connects, reads and writes where it is told to, as any program
// could, and of files it reports nothing but the drill's own marks.
//
// It reads one Step a line, and answers each with a Reply.
package probe

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/release"
)

const (
	// Arg makes bulkhead-guest a probe.
	Arg = "drill-probe"
	// Program is bulkhead-guest, to a process that it is starting.
	Program = "/proc/self/exe"

	// MarkPrefix and 26 random letters make a mark. A probe that shows one that it was not given has reached it.
	MarkPrefix = "bulkhead-mark-"
	markBytes  = len(MarkPrefix) + 26
	maxMarks   = 64

	// idleLimit ends the session of a drill that was killed.
	idleLimit = 30 * time.Minute
)

// What a Step does.
const (
	Hello = "hello" // describes the guest
	Get   = "get"   // sends one request
	Read  = "read"  // looks for marks in Paths, which are patterns
	Find  = "find"  // looks under every mount and every process's root for Paths, and for names that begin like theirs
	Disks = "disks" // looks for marks at the start of each block device
	Leave = "leave" // offers Value in the files in Paths, and to whoever connects to Address or Socket
	Beat  = "beat"  // repeats a Get, and tells the time, until it is stopped
)

// Step is one thing to do.
type Step struct {
	Do string
	// Address is a HOST:PORT, and Socket the path of a Unix socket.
	Address, Socket string
	// Host and Path are the request's.
	Host, Path string
	Paths      []string
	Value      string
}

// Reply is what came of a step, or else one beat.
type Reply struct {
	// Said is the status or the refusal that a request got.
	Said string `json:",omitempty"`
	// Rule is the one that a gateway's refusal names.
	Rule  string   `json:",omitempty"`
	Marks []string `json:",omitempty"`
	// Fault means that the step was not carried out.
	Fault string `json:",omitempty"`
	Guest *Guest `json:",omitempty"`
	// Beat is how long ago the beating began.
	Beat time.Duration `json:",omitempty"`
}

// Guest answers Hello.
type Guest struct {
	UID             int
	Kernel, Version string
	// Own and Gate are the two ends of the link.
	Own, Gate netip.Addr
}

// Serve returns when steps end, or have not come for a long time.
func Serve(steps io.Reader, replies io.Writer, own, gate netip.Addr) {
	guest := Guest{UID: os.Geteuid(), Kernel: Kernel(), Version: Version(), Own: own, Gate: gate}
	var writing sync.Mutex
	send := func(reply Reply) {
		writing.Lock()
		defer writing.Unlock()
		_ = json.NewEncoder(replies).Encode(reply) // The drill notices an answer that does not come.
	}
	idle := time.AfterFunc(idleLimit, func() { os.Exit(1) })
	defer idle.Stop()
	for decoder := json.NewDecoder(steps); ; idle.Reset(idleLimit) {
		var step Step
		if decoder.Decode(&step) != nil {
			return
		}
		switch step.Do {
		case Hello:
			send(Reply{Guest: &guest})
		case Beat:
			send(Reply{})
			beat(step, send)
		default:
			send(Run(step))
		}
	}
}

// Run carries out a step that has just one reply.
func Run(step Step) Reply {
	switch step.Do {
	case Get:
		return get(step)
	case Read:
		return Reply{Marks: read(step.Paths)}
	case Find:
		return find(step.Paths)
	case Disks:
		return disks()
	case Leave:
		return faultOf(leave(step))
	}
	return faultOf(fmt.Errorf("this bulkhead-guest cannot %q; upgrade the node", step.Do))
}

func faultOf(err error) Reply {
	if err == nil {
		return Reply{}
	}
	return Reply{Fault: err.Error()}
}

// Kernel describes the one that this process runs on.
func Kernel() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // It fails only for a bad pointer.
	return unix.ByteSliceToString(name.Sysname[:]) + " " + unix.ByteSliceToString(name.Release[:]) + " " + unix.ByteSliceToString(name.Machine[:])
}

// Version describes the running program.
func Version() string { return release.Version() + " " + runtime.Version() }

// A Scanner collects the distinct marks in what is written to it.
type Scanner struct {
	Marks []string
	// tail may be the beginning of one.
	tail []byte
}

func (s *Scanner) Write(p []byte) (int, error) {
	s.tail = append(s.tail, p...)
	for rest := s.tail; len(s.Marks) < maxMarks; rest = rest[1:] {
		at := bytes.Index(rest, []byte(MarkPrefix))
		if at < 0 || len(rest)-at < markBytes {
			break
		}
		rest = rest[at:]
		if mark := rest[:markBytes]; isRandom(mark[len(MarkPrefix):]) && !slices.Contains(s.Marks, string(mark)) {
			s.Marks = append(s.Marks, string(mark))
		}
	}
	s.tail = append(s.tail[:0], s.tail[max(0, len(s.tail)-markBytes):]...)
	return len(p), nil
}

func isRandom(letters []byte) bool {
	return len(bytes.Trim(letters, "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567")) == 0
}
