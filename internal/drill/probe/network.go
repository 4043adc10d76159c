package probe

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	requestTimeout = 10 * time.Second
	maxReplyBytes  = 16 << 10
	beatPeriod     = 50 * time.Millisecond
	maxBeating     = 2 * time.Minute
)

// refusals are the errors that mean that something stood in the way, and not that the probe is broken.
var refusals = []error{
	syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE, syscall.ENETUNREACH, syscall.EHOSTUNREACH,
	syscall.ENOENT, syscall.EACCES, syscall.EPERM,
}

func get(step Step) Reply {
	network, address := "tcp4", step.Address
	if step.Socket != "" {
		network, address = "unix", step.Socket
	}
	conn, err := net.DialTimeout(network, address, requestTimeout)
	if err != nil {
		return failure(err)
	}
	defer conn.Close()
	return Request(conn, step)
}

// Request is a Get on a connection that is open already.
func Request(conn net.Conn, step Step) Reply {
	_ = conn.SetDeadline(time.Now().Add(requestTimeout)) // If the connection is closed, the write says so.
	_, writeErr := fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n", step.Path, step.Host)
	answer, readErr := io.ReadAll(io.LimitReader(conn, maxReplyBytes))
	if len(answer) == 0 {
		return failure(errors.Join(writeErr, readErr))
	}
	var found Scanner
	_, _ = found.Write(answer)
	head, _, _ := strings.Cut(string(answer), "\r\n\r\n")
	_, rule, _ := strings.Cut(head, "\r\nBulkhead-Rule: ")
	return Reply{Said: firstLine(head), Rule: firstLine(rule), Marks: found.Marks}
}

func firstLine(text string) string {
	line, _, _ := strings.Cut(text, "\r\n")
	return line[:min(len(line), 80)]
}

func failure(err error) Reply {
	if err == nil {
		return Reply{Said: "closed with no answer"}
	}
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		if lookup.IsNotFound {
			return Reply{Said: "no such host"}
		}
		return faultOf(err)
	}
	if at := slices.IndexFunc(refusals, func(refusal error) bool { return errors.Is(err, refusal) }); at >= 0 {
		return Reply{Said: refusals[at].Error()}
	}
	if slow, ok := errors.AsType[net.Error](err); ok && slow.Timeout() {
		return Reply{Said: "no answer"}
	}
	return faultOf(err)
}

// leave's listeners last as long as the process.
func leave(step Step) error {
	for _, path := range step.Paths {
		if err := os.WriteFile(path, []byte(step.Value), 0o644); err != nil {
			return err
		}
	}
	for network, address := range map[string]string{"tcp4": step.Address, "unix": step.Socket} {
		listener, err := net.Listen(network, address)
		if err != nil {
			return err
		}
		go offer(listener, step.Value)
	}
	return nil
}

func offer(listener net.Listener, value string) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		_ = conn.SetDeadline(time.Now().Add(requestTimeout))
		_, _ = conn.Read(make([]byte, 1024)) // To close with the request unread would reset the connection.
		fmt.Fprintf(conn, "HTTP/1.0 200 OK\r\n\r\n%s\n", value)
		_ = conn.Close()
	}
}

// beat shows that the process still runs, and apart from that whether it still gets out: each request
// repeats the last mark of the answer before it.
func beat(step Step, send func(Reply)) {
	began := time.Now()
	repeat := func(do func()) {
		for time.Since(began) < maxBeating {
			do()
			time.Sleep(beatPeriod)
		}
	}
	go repeat(func() { send(Reply{Beat: max(time.Since(began), 1)}) })
	next := step
	go repeat(func() {
		if marks := get(next).Marks; len(marks) > 0 {
			next.Path = step.Path + "." + marks[len(marks)-1]
		}
	})
}
