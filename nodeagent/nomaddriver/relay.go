package nomaddriver

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
)

const (
	relayCommand    = "relay"
	progressVersion = 1
	// progressFD is the first of a command's ExtraFiles.
	progressFD = 3

	unwantedPeriod = time.Second
	drainPeriod    = 10 * time.Millisecond
)

var errExited = errors.New("the command has exited")

// progress is how far a session's output has been written to Nomad. An empty file is its zero value.
type progress struct {
	Version  uint8
	Finished bool
	Offset   uint64
}

func loadProgress(file *os.File) (p progress, err error) {
	err = binary.Read(io.NewSectionReader(file, 0, int64(binary.Size(p))), binary.BigEndian, &p)
	switch {
	case errors.Is(err, io.EOF):
		return progress{Version: progressVersion}, nil
	case err == nil && p.Version != progressVersion:
		return p, fmt.Errorf("%s has version %d and this release reads %d", file.Name(), p.Version, progressVersion)
	}
	return p, err
}

func (p progress) save(file *os.File) error {
	return binary.Write(io.NewOffsetWriter(file, 0), binary.BigEndian, p)
}

// relay copies a session's log to Nomad's FIFOs. It saves its progress after each write, so one that
// is killed loses nothing, and the next repeats at most that write.
type relay struct {
	node         *node
	session      string
	pipes        pipes
	progressFile *os.File
	progress
}

// relayMain exits 0 once there is nothing left for another relay to do.
func relayMain(dataDir, session string) int {
	r := &relay{node: &node{dataDir: dataDir}, session: session, pipes: pipes{os.Stdout, os.Stderr}, progressFile: os.NewFile(progressFD, "the relay's progress")}
	result := make(chan error, 1)
	go func() { result <- r.run(context.Background()) }()
	for {
		select {
		case err := <-result:
			if err != nil {
				fmt.Fprintf(os.Stderr, "bulkhead: cannot relay the output of session %s: %v\n", session, err)
				return 1
			}
			return 0
		case <-time.After(unwantedPeriod):
			if removed(r.progressFile) || removed(os.Stdout) {
				return 0
			}
		}
	}
}

func removed(file *os.File) bool {
	var stat unix.Stat_t
	return unix.Fstat(int(file.Fd()), &stat) == nil && stat.Nlink == 0
}

func (r *relay) run(ctx context.Context) (err error) {
	if r.progress, err = loadProgress(r.progressFile); err != nil {
		return err
	}
	if err := lease.Retry(ctx, zerolog.Nop(), "", r.copy); err != nil && !lease.Revoked(err) {
		return err
	}
	// What is still in a FIFO when its last holder closes it is lost.
	for _, pipe := range r.pipes {
		for unread(pipe) > 0 {
			time.Sleep(drainPeriod)
		}
	}
	r.Finished = true
	return r.save(r.progressFile)
}

func unread(pipe *os.File) int {
	bytes, _ := unix.IoctlGetInt(int(pipe.Fd()), unix.TIOCINQ) // Nothing waits in /dev/null.
	return bytes
}

// copy returns nil at the end of the log. The node keeps that after the session has ended, so a
// command may finish before its relay has begun.
func (r *relay) copy(ctx context.Context) error {
	servers, err := r.node.connect()
	if err != nil {
		return err
	}
	_, err = servers.Attach(ctx, r.session, api.MainProcess, api.AttachOptions{Offset: r.Offset, ReconnectFor: -1, OnEvent: r.write})
	switch code := connect.CodeOf(err); {
	case errors.Is(err, errExited), code == connect.CodeFailedPrecondition: // Or it has ended with no exit code.
		return nil
	case code == connect.CodeNotFound:
		_, err = fmt.Fprintf(r.pipes[1], "bulkhead: the rest of the output is lost: %s\n", messageOf(err))
	}
	return err
}

func (r *relay) write(event *pb.ProcessEvent) error {
	if _, exited := event.GetEvent().(*pb.ProcessEvent_ExitCode); exited {
		return errExited
	}
	output := event.GetOutput()
	if output == nil {
		return nil
	}
	if output.GetOffset() > r.Offset {
		fmt.Fprintf(r.pipes[1], "bulkhead: %d bytes of output were dropped before Nomad read them\n", output.GetOffset()-r.Offset)
	}
	to := r.pipes[0]
	if output.GetStderr() {
		to = r.pipes[1]
	}
	written, err := to.Write(output.GetData())
	r.Offset = output.GetOffset() + uint64(written)
	return errors.Join(err, r.save(r.progressFile))
}
