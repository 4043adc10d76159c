package service

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"net"
	"syscall"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/archive"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// past is a deadline that interrupts I/O at once, whatever the clock has been set to.
var past = time.Unix(1, 0)

// call is one request on its stream. Reading it yields the data that follows the request.
type call struct {
	guestproto.Request
	stream net.Conn
	// ctx ends when the connection is lost, or when the call is seen to be abandoned.
	ctx     context.Context
	abandon context.CancelFunc

	unread []byte
	sawEOF bool
	result guestproto.Result
}

func (s *service) serveCall(ctx context.Context, stream net.Conn) {
	defer stream.Close()
	c := &call{stream: stream}
	c.ctx, c.abandon = context.WithCancel(ctx)
	defer c.abandon()
	context.AfterFunc(c.ctx, func() { _ = stream.SetWriteDeadline(past) })

	frame, err := guestproto.ReadFrame(stream, guestproto.FromHost)
	if err != nil {
		return
	}
	if c.Request, err = frame.Request(); err != nil {
		err = invalid("cannot read the request: %v", err)
	} else {
		err = s.dispatch(c)
	}
	if err != nil {
		c.result.Error = refusal(err)
	}
	_ = c.send(c.result.Frame()) // It fails only if nobody is listening.
}

func (s *service) dispatch(c *call) error {
	if c.Version > guestproto.Version {
		return tooNew(c.Op)
	}
	switch c.Op {
	case guestproto.OpPing:
		return nil
	case guestproto.OpSetClock:
		return s.setClock(c.Time)
	case guestproto.OpRehearse:
		return s.run(c, s.rehearse)
	case guestproto.OpRun:
		return s.run(c, s.bind)
	case guestproto.OpStart:
		return s.start(c)
	case guestproto.OpListProcesses:
		return c.sendItems(s.processes.list)
	case guestproto.OpAttach:
		return s.withProcess(c, attach)
	case guestproto.OpWait:
		return s.withProcess(c, wait)
	case guestproto.OpWriteStdin:
		return s.withProcess(c, writeStdin)
	case guestproto.OpSignal:
		return s.withProcess(c, sendSignal)
	case guestproto.OpResize:
		return s.withProcess(c, resize)
	case guestproto.OpUpload:
		return upload(c, s.defaults())
	case guestproto.OpDownload:
		return download(c, s.defaults())
	case guestproto.OpReadFile:
		return s.withPath(c, "read", readFile)
	case guestproto.OpWriteFile:
		return s.withPath(c, "write", writeFile)
	case guestproto.OpStatFile:
		return s.withPath(c, "look at", statFile)
	case guestproto.OpListDirectory:
		return s.withPath(c, "list", listDirectory)
	case guestproto.OpMakeDirectory:
		return s.withPath(c, "make", makeDirectory)
	case guestproto.OpMoveFile:
		return s.withPath(c, "move", moveFile)
	case guestproto.OpRemoveFile:
		return s.withPath(c, "remove", removeFile)
	case guestproto.OpDial:
		return forward(c)
	default:
		return tooNew(c.Op)
	}
}

func (s *service) start(c *call) error {
	p, err := s.processes.start(c.Process, s.defaults())
	if err == nil {
		c.result.PID = p.pid()
	}
	return err
}

// run is a bind, a start and an attach in one call, which is cheaper than three.
func (s *service) run(c *call, bind func(guestproto.Binding) error) error {
	if err := bind(c.Binding); err != nil {
		return err
	}
	if err := s.start(c); err != nil {
		return err
	}
	if err := c.send(guestproto.Frame{Kind: guestproto.KindReady}); err != nil {
		return err
	}
	c.ID = c.Process.ID
	return s.withProcess(c, attach)
}

func (s *service) withProcess(c *call, handle func(*call, *process) error) error {
	p := s.processes.find(c.ID)
	if p == nil {
		return guestproto.Errorf(guestproto.CodeNotFound, "cannot find process %q: it was never started, or exited long ago", c.ID)
	}
	return handle(c, p)
}

func tooNew(op guestproto.Op) error {
	return invalid("cannot serve %q: this session was started by an older version of Bulkhead; start a new one", op)
}

func invalid(format string, args ...any) error {
	return guestproto.Errorf(guestproto.CodeInvalid, format, args...)
}

func refusal(err error) *guestproto.Error {
	if refusal, ok := errors.AsType[*guestproto.Error](err); ok {
		return &guestproto.Error{Code: refusal.Code, Message: err.Error()}
	}
	code := guestproto.CodeFailed
	switch {
	case errors.Is(err, fs.ErrNotExist):
		code = guestproto.CodeNotFound
	case errors.Is(err, archive.ErrInvalid):
		code = guestproto.CodeInvalid
	case errors.Is(err, archive.ErrLimit), errors.Is(err, syscall.ENOSPC):
		code = guestproto.CodeLimit
	}
	return &guestproto.Error{Code: code, Message: err.Error()}
}

func (c *call) send(frame guestproto.Frame) error {
	if err := c.ctx.Err(); err != nil {
		return err
	}
	_, err := c.stream.Write(frame.Encode())
	return err
}

// sendItems answers with whatever produce sends, each as a line of JSON.
func (c *call) sendItems(produce func(send func(any) error) error) error {
	w := bufio.NewWriterSize(guestproto.DataWriter(c.send), guestproto.MaxDataBytes)
	if err := produce(json.NewEncoder(w).Encode); err != nil {
		return err
	}
	return w.Flush()
}

func (c *call) Read(p []byte) (int, error) {
	for len(c.unread) == 0 {
		if c.sawEOF {
			return 0, io.EOF
		}
		frame, err := guestproto.ReadFrame(c.stream, guestproto.FromHost)
		if err == nil && frame.Kind == guestproto.KindRequest {
			err = frame.Kind.Unexpected()
		}
		if err != nil {
			c.abandon()
			return 0, err
		}
		c.unread, c.sawEOF = frame.Payload, frame.Kind == guestproto.KindEOF
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

// watch discards whatever else the host sends, and ends c.ctx when it abandons the call.
func (c *call) watch() {
	go func() {
		_, _ = io.Copy(io.Discard, c.stream)
		c.abandon()
	}()
}
