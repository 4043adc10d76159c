package service

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// endOfFile is Ctrl-D.
const endOfFile = 0x04

// input writes each byte of a process's standard input once, however often it arrives.
type input struct {
	// file is closed when the process exits, which interrupts a write.
	file     *os.File
	terminal bool

	// turn is a lock that a context can interrupt. It guards the fields below.
	turn    chan struct{}
	offset  uint64
	midLine bool
	ended   bool
}

func newInput(file *os.File, terminal bool) *input {
	return &input{file: file, terminal: terminal, turn: make(chan struct{}, 1)}
}

func (in *input) write(ctx context.Context, offset uint64, data []byte, closeAfter bool) error {
	select {
	case in.turn <- struct{}{}:
		defer func() { <-in.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if in.ended {
		return nil
	}
	if offset == guestproto.AtEnd {
		offset = in.offset
	}
	if offset > in.offset {
		return invalid("cannot write to stdin at offset %d: only %d bytes have been written", offset, in.offset)
	}
	data = data[min(in.offset-offset, uint64(len(data))):]
	n, err := in.push(ctx, data)
	if n > 0 {
		in.offset += uint64(n)
		in.midLine = data[n-1] != '\n' && data[n-1] != '\r'
	}
	if err != nil || !closeAfter {
		return err
	}
	return in.end(ctx)
}

func (in *input) end(ctx context.Context) error {
	if !in.terminal {
		in.ended = true
		closeFiles(in.file)
		return nil
	}
	keys := []byte{endOfFile}
	if in.midLine {
		keys = append(keys, endOfFile) // The first only hands over the unfinished line.
	}
	if _, err := in.push(ctx, keys); err != nil {
		return err
	}
	in.ended = true
	return nil
}

// push writes until ctx ends. If nothing will read the data any more, it ends the input instead.
func (in *input) push(ctx context.Context, data []byte) (written int, err error) {
	defer context.AfterFunc(ctx, func() { _ = in.file.SetWriteDeadline(past) })()
	// A deadline that is not ours was left by an earlier writer.
	for written < len(data) && !in.ended {
		_ = in.file.SetWriteDeadline(time.Time{})
		if err := ctx.Err(); err != nil {
			return written, err
		}
		n, err := in.file.Write(data[written:])
		written += n
		in.ended = err != nil && !errors.Is(err, os.ErrDeadlineExceeded)
	}
	return written, nil
}
