package api

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"iter"
	"time"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// DefaultReconnectFor is how long Attach and Watch keep trying after they have lost contact.
// It covers the restart of a server or of a node agent.
const DefaultReconnectFor = 2 * time.Minute

// NoExitCode is what Attach returns for a process that it did not see exit.
const NoExitCode = -1

// An attempt that lasted this long was no failure to connect, even if it had nothing to report.
const steadyAfter = time.Minute

// AttachOptions say where a process's input comes from and where its output goes.
// Every field is optional. Attach calls the writers and callbacks one at a time.
type AttachOptions struct {
	// Stdin is the process's whole input; the process must have been started with stdin open.
	// Attach does not wait for it, so one Read may still be under way when Attach returns.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Offset is how many bytes of output to skip, counted over both streams.
	Offset uint64
	// NoFollow returns what the log of MainProcess holds now.
	NoFollow bool
	// ReconnectFor replaces DefaultReconnectFor. A negative value gives up at the first failure.
	ReconnectFor time.Duration

	// OnState is called with SessionPaused, SessionParked and SessionRunning as the session becomes each.
	OnState func(state string)
	// OnDropped is called where output is missing because it was not read in time.
	OnDropped func(bytes uint64)
	// OnReconnect is called once for each loss of contact.
	OnReconnect func(cause error)
	// OnEvent sees every event once. An error from it ends Attach.
	OnEvent func(*pb.ProcessEvent) error
}

// Attach follows a process from its first byte of output to its exit, and returns its exit code.
// When contact is lost it goes on from where it was, so no byte of input or output is repeated.
// Attaching to MainProcess waits for the session to start. Ending ctx leaves the process running.
func (c *Client) Attach(ctx context.Context, session, process string, o AttachOptions) (exitCode int, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	a := &attachment{AttachOptions: o, client: c, session: session, process: process, offset: o.Offset, state: SessionRunning, exitCode: NoExitCode}
	if o.Stdin != nil {
		go func() {
			// Without the rest of its input the process might wait for ever.
			if err := a.feedStdin(ctx); err != nil {
				cancel(err)
			}
		}()
	}
	err = persist(ctx, o.ReconnectFor, o.OnReconnect, a.receive)
	return a.exitCode, err
}

// attachment is what one Attach remembers from stream to stream.
type attachment struct {
	AttachOptions
	client           *Client
	session, process string

	offset   uint64
	state    string
	exitCode int
}

func (a *attachment) receive(ctx context.Context, progress func()) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := a.client.Guest.AttachProcess(ctx, &pb.AttachProcessRequest{
		Session: a.session, Process: a.process, Offset: a.offset, NoFollow: a.NoFollow,
	})
	if err != nil {
		return classify(err)
	}
	defer stream.Close()
	for a.exitCode == NoExitCode && stream.Receive() {
		if event := stream.Msg(); a.isNews(event) {
			progress()
			if err := a.deliver(event); err != nil {
				return err
			}
		}
	}
	if a.exitCode != NoExitCode || a.NoFollow && stream.Err() == nil {
		return nil
	}
	return streamEnded(stream.Err())
}

// isNews cuts from event whatever an earlier stream delivered, and reports whether anything is left.
func (a *attachment) isNews(event *pb.ProcessEvent) bool {
	switch event := event.GetEvent().(type) {
	case *pb.ProcessEvent_Output:
		output := event.Output
		if output.Offset < a.offset {
			output.Data = output.Data[min(a.offset-output.Offset, uint64(len(output.Data))):]
			output.Offset = a.offset
		}
		return len(output.Data) > 0 || output.Offset > a.offset
	case *pb.ProcessEvent_SessionState:
		return event.SessionState != a.state
	default:
		return true
	}
}

func (a *attachment) deliver(event *pb.ProcessEvent) error {
	if a.OnEvent != nil {
		if err := a.OnEvent(event); err != nil {
			return err
		}
	}
	switch event := event.GetEvent().(type) {
	case *pb.ProcessEvent_Output:
		return a.write(event.Output)
	case *pb.ProcessEvent_SessionState:
		a.state = event.SessionState
		if a.OnState != nil {
			a.OnState(a.state)
		}
	case *pb.ProcessEvent_ExitCode:
		// A shell would read 256 as success.
		if event.ExitCode < 0 || event.ExitCode > 255 {
			return fmt.Errorf("cannot use exit code %d from the guest: it is not between 0 and 255", event.ExitCode)
		}
		a.exitCode = int(event.ExitCode)
	}
	return nil
}

func (a *attachment) write(output *pb.Output) error {
	if output.Offset > a.offset && a.OnDropped != nil {
		a.OnDropped(output.Offset - a.offset)
	}
	a.offset = output.Offset + uint64(len(output.Data))
	to := a.Stdout
	if output.Stderr {
		to = a.Stderr
	}
	if to == nil {
		return nil
	}
	if _, err := to.Write(output.Data); err != nil {
		return fmt.Errorf("cannot write the output: %w", err)
	}
	return nil
}

func (a *attachment) feedStdin(ctx context.Context) error {
	buffer := make([]byte, MaxChunkBytes)
	for offset := uint64(0); ctx.Err() == nil; {
		n, readErr := a.Stdin.Read(buffer)
		atEnd := errors.Is(readErr, io.EOF)
		if n > 0 || atEnd {
			request := &pb.WriteStdinRequest{Session: a.session, Process: a.process, Offset: offset, Data: buffer[:n], Close: atEnd}
			err := persist(ctx, a.ReconnectFor, nil, func(ctx context.Context, _ func()) error {
				_, err := a.client.Guest.WriteStdin(ctx, request)
				return classify(err)
			})
			if err != nil && !takesNoInput(err) {
				return fmt.Errorf("cannot send the input: %w", err)
			}
			if err != nil || atEnd {
				return nil
			}
			offset += uint64(n)
		}
		if readErr != nil {
			// Closing the process's input here would pass off a part of it as the whole.
			return fmt.Errorf("cannot read the input: %w", readErr)
		}
	}
	return nil
}

// takesNoInput is the remote EPIPE: the process has closed its input or ended, and the output will say how.
func takesNoInput(err error) bool {
	code := connect.CodeOf(err)
	return code == connect.CodeFailedPrecondition || code == connect.CodeNotFound || code == connect.CodeAborted
}

// Watch is WatchSessions, carried on through losses of contact for DefaultReconnectFor. After each of
// those, every matching session is sent again. An error is the last thing that it yields.
func (c *Client) Watch(ctx context.Context, filter *pb.SessionFilter) iter.Seq2[*pb.WatchSessionsResponse, error] {
	return follow(ctx, &pb.WatchSessionsRequest{Filter: filter}, c.Sessions.WatchSessions)
}

// follow yields the messages of a stream that has no end, and opens it again whenever contact is lost.
func follow[Request, Response any](
	ctx context.Context, request *Request, open func(context.Context, *Request) (*connect.ServerStreamForClient[Response], error),
) iter.Seq2[*Response, error] {
	return func(yield func(*Response, error) bool) {
		err := persist(ctx, DefaultReconnectFor, nil, func(ctx context.Context, progress func()) error {
			stream, err := open(ctx, request)
			if err != nil {
				return classify(err)
			}
			defer stream.Close()
			for stream.Receive() {
				progress()
				if !yield(stream.Msg(), nil) {
					return nil
				}
			}
			return streamEnded(stream.Err())
		})
		if err != nil {
			yield(nil, err)
		}
	}
}

// ErrLostContact is in the errors of an Attach or Watch that gave up reconnecting.
// The session may well be running still.
var ErrLostContact = errors.New("lost contact")

// interruption marks a failure that another attempt may get past.
type interruption struct{ error }

// classify tells a connection that broke from a server that said no.
func classify(err error) error {
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted || err == nil {
		return err
	}
	switch connect.CodeOf(err) {
	case connect.CodeUnavailable, connect.CodeCanceled:
		return interruption{err}
	case connect.CodeUnknown, connect.CodeInternal, connect.CodeInvalidArgument:
		// Connect reports a stream that was cut short as one of these, by where the cut fell.
		if !connect.IsWireError(err) {
			return interruption{err}
		}
	}
	return err
}

// streamEnded classifies the end of a stream that had more to send.
func streamEnded(err error) error {
	if err == nil {
		return interruption{errors.New("the server ended the stream early")}
	}
	return classify(err)
}

// persist repeats attempt while it is interrupted, until an outage has lasted for limit.
// An attempt ends an outage by calling progress.
func persist(ctx context.Context, limit time.Duration, onOutage func(error), attempt func(ctx context.Context, progress func()) error) error {
	if limit == 0 {
		limit = DefaultReconnectFor
	}
	var outageBegan time.Time
	var pauses transport.Backoff
	for {
		attemptBegan := time.Now()
		err := attempt(withoutRetries(ctx), func() { outageBegan = time.Time{} })
		if err != nil && ctx.Err() != nil {
			return context.Cause(ctx)
		}
		broken, interrupted := errors.AsType[interruption](err)
		if !interrupted {
			return err
		}
		if outageBegan.IsZero() || time.Since(attemptBegan) > steadyAfter {
			outageBegan, pauses = time.Now(), transport.Backoff{}
			if onOutage != nil && limit > 0 {
				onOutage(broken.error)
			}
		}
		if time.Since(outageBegan) > limit {
			return fmt.Errorf("%w: %w", ErrLostContact, broken.error)
		}
		if pauses.Wait(ctx) != nil {
			return context.Cause(ctx)
		}
	}
}
