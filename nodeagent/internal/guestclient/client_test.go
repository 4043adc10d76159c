package guestclient

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"runtime"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// mockGuest returns a client whose every connection is handed to serve, in memory.
func mockGuest(t testing.TB, serve func(net.Conn)) *Client {
	client := New(func(context.Context) (net.Conn, error) {
		near, far := net.Pipe()
		go serve(far)
		return near, nil
	})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// answering gives every call the same bytes, and then ends its stream.
func answering(answer []byte) func(net.Conn) {
	return func(conn net.Conn) {
		session, err := yamux.Server(conn, guestproto.MuxConfig())
		for err == nil {
			var stream net.Conn
			if stream, err = session.Accept(); err == nil {
				go func() {
					_, _ = guestproto.ReadFrame(stream, guestproto.FromHost)
					_, _ = stream.Write(answer)
					_ = stream.Close()
					_, _ = io.Copy(io.Discard, stream)
				}()
			}
		}
	}
}

func frame(kind guestproto.Kind, payload string) []byte {
	return guestproto.Frame{Kind: kind, Payload: []byte(payload)}.Encode()
}

func result(payload string) []byte { return frame(guestproto.KindResult, payload) }

func output(offset uint64, data string) []byte {
	return Output{Offset: offset, Data: []byte(data)}.Frame().Encode()
}

func join(frames ...[]byte) []byte { return bytes.Join(frames, nil) }

func ignore(Output) error { return nil }

func wantTransportError(t *testing.T, err error) {
	t.Helper()
	if _, refusal := errors.AsType[*Error](err); err == nil || refusal || errors.Is(err, io.EOF) {
		t.Fatalf("got %v, want a failure of the transport", err)
	}
}

var (
	exited = result(`{"exit_code":0}`)

	// badAnswers are to an attach at offset 10.
	badAnswers = map[string][]byte{
		"nothing":              nil,
		"text":                 []byte("HTTP/1.1 200 OK\r\n\r\n"),
		"huge frame":           {byte(guestproto.KindOutput), 0xff, 0xff, 0xff, 0xff},
		"cut frame":            output(10, "data")[:16],
		"no result":            output(10, "data"),
		"before the offset":    join(output(9, "data"), exited),
		"overlap":              join(output(10, "data"), output(13, "data"), exited),
		"overflowing offset":   join(output(math.MaxUint64-1, "data"), exited),
		"empty output":         join(output(10, ""), exited),
		"short output":         join(frame(guestproto.KindOutput, "abc"), exited),
		"another call's frame": join(frame(guestproto.KindData, "0123456789"), exited),
		"a request":            join(frame(guestproto.KindRequest, "{}"), exited),
		"not JSON":             result("\x1b[2J"),
		"no exit code":         result(`{}`),
		"exit code too high":   result(`{"exit_code":256}`),
		"negative exit code":   result(`{"exit_code":-1}`),
	}
)

func TestGarbageIsATransportError(t *testing.T) {
	for name, answer := range badAnswers {
		t.Run(name, func(t *testing.T) {
			_, err := mockGuest(t, answering(answer)).Attach(t.Context(), "p", 10, ignore)
			wantTransportError(t, err)
		})
	}
}

func TestGapsAndUnknownFieldsAreAccepted(t *testing.T) {
	client := mockGuest(t, answering(join(output(10, "a"), output(99, "b"), result(`{"exit_code":7,"added":true}`))))
	var offsets []uint64
	exitCode, err := client.Attach(t.Context(), "p", 10, func(o Output) error {
		offsets = append(offsets, o.Offset)
		return nil
	})
	if exitCode != 7 || err != nil || len(offsets) != 2 || offsets[1] != 99 {
		t.Fatalf("got exit %d and offsets %v: %v", exitCode, offsets, err)
	}
}

func TestCutStreamIsNotSuccess(t *testing.T) {
	data := frame(guestproto.KindData, "half")
	wantTransportError(t, mockGuest(t, answering(data)).Download(t.Context(), "/f", io.Discard))
	wantTransportError(t, mockGuest(t, answering(result("{}"))).Upload(t.Context(), "/f", bytes.NewReader(make([]byte, 16<<20))))

	conn, err := mockGuest(t, answering(join(frame(guestproto.KindReady, ""), data))).Dial(t.Context(), 80)
	if err != nil {
		t.Fatal(err)
	}
	_, err = io.ReadAll(conn)
	wantTransportError(t, err)
}

func TestRefusalIsSafeToPrint(t *testing.T) {
	answer := result(`{"error":{"code":"new","message":"a\u001b[2J\nb\u202e\u009b` + strings.Repeat("é", 3000) + `"}}`)
	refusal, ok := errors.AsType[*Error](mockGuest(t, answering(answer)).Ping(t.Context()))
	if !ok || refusal.Code != CodeFailed || !strings.HasPrefix(refusal.Message, "a[2J bé") || len(refusal.Message) > guestproto.MaxMessageBytes {
		t.Fatalf("got %#v", refusal)
	}
}

func TestGuestMayOnlyAnswer(t *testing.T) {
	for name, header := range map[string][]byte{
		"ping":       {0, 2, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0},
		"new stream": {0, 1, 0, 1, 0, 0, 0, 2, 0, 0, 0, 0},
		"not yamux":  []byte("SSH-2.0-Guest"),
	} {
		t.Run(name, func(t *testing.T) {
			accepted := make(chan int, 1)
			client := mockGuest(t, func(conn net.Conn) {
				defer conn.Close()
				n, _ := conn.Write(bytes.Repeat(header, 100))
				accepted <- n
			})
			wantTransportError(t, client.Ping(t.Context()))
			if n := <-accepted; n > guestproto.MuxHeaderBytes {
				t.Fatalf("the client read %d bytes", n)
			}
		})
	}
}

var everyCall = map[string]func(context.Context, *Client) error{
	"Ping":     func(ctx context.Context, c *Client) error { return c.Ping(ctx) },
	"SetClock": func(ctx context.Context, c *Client) error { return c.SetClock(ctx, time.Now()) },
	"WriteStdin": func(ctx context.Context, c *Client) error {
		return c.WriteStdin(ctx, "p", 0, make([]byte, 1<<20), true)
	},
	"Upload": func(ctx context.Context, c *Client) error {
		return c.Upload(ctx, "/f", bytes.NewReader(make([]byte, 1<<20)))
	},
	"Download": func(ctx context.Context, c *Client) error { return c.Download(ctx, "/f", io.Discard) },
	"Attach":   func(ctx context.Context, c *Client) error { _, err := c.Attach(ctx, "p", 0, ignore); return err },
	"Wait":     func(ctx context.Context, c *Client) error { _, err := c.Wait(ctx, "p"); return err },
	"Dial":     func(ctx context.Context, c *Client) error { _, err := c.Dial(ctx, 80); return err },
}

func TestCallsToAFrozenGuestEndWhenAsked(t *testing.T) {
	// Each guest calls frozen once a call has reached it.
	guests := map[string]func(t *testing.T, frozen func()) *Client{
		"while dialling": func(_ *testing.T, frozen func()) *Client {
			return New(func(ctx context.Context) (net.Conn, error) {
				frozen()
				<-ctx.Done()
				return nil, ctx.Err()
			})
		},
		"with full buffers": func(t *testing.T, frozen func()) *Client {
			return mockGuest(t, func(conn net.Conn) {
				_, _ = conn.Read(make([]byte, 1))
				frozen()
			})
		},
		"in the middle of a frame": func(t *testing.T, frozen func()) *Client {
			return mockGuest(t, func(conn net.Conn) {
				_, _ = conn.Read(make([]byte, guestproto.MuxHeaderBytes))
				go func() { _, _ = io.Copy(io.Discard, conn) }()
				_, _ = conn.Write([]byte{0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 99, 'x'})
				frozen()
			})
		},
	}
	for state, newGuest := range guests {
		for name, call := range everyCall {
			t.Run(state+"/"+name, func(t *testing.T) {
				goroutines := runtime.NumGoroutine()
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				client := newGuest(t, cancel)
				if err := call(ctx, client); !errors.Is(err, context.Canceled) {
					t.Errorf("at the end of its context: %v", err)
				}
				_ = client.Close()

				client = newGuest(t, func() { go func() { _ = client.Close() }() })
				for range 2 {
					if err := call(t.Context(), client); !errors.Is(err, ErrClosed) {
						t.Errorf("on a closed client: %v", err)
					}
				}
				testkit.Eventually(t, func() error {
					if now := runtime.NumGoroutine(); now > goroutines {
						return fmt.Errorf("%d goroutines, up from %d", now, goroutines)
					}
					return nil
				})
			})
		}
	}
}

func TestGuestCannotHoardAbandonedCalls(t *testing.T) {
	client := mockGuest(t, func(conn net.Conn) {
		session, err := yamux.Server(conn, guestproto.MuxConfig())
		for err == nil {
			var stream net.Conn
			if stream, err = session.Accept(); err == nil {
				_, _ = guestproto.ReadFrame(stream, guestproto.FromHost)
				_, err = stream.Write(result("{}")) // It never closes the stream.
			}
		}
	})
	for i := range maxCalls + 1 {
		if err := client.Ping(t.Context()); (err != nil) != (i == maxCalls) {
			t.Fatalf("call %d: %v", i, err)
		}
	}
}

func TestRedialsAfterAFailure(t *testing.T) {
	errDown, dials := errors.New("down"), 0
	client := New(func(context.Context) (net.Conn, error) {
		near, far := net.Pipe()
		switch dials++; dials {
		case 1:
			return nil, errDown
		case 2:
			return near, far.Close()
		default:
			go answering(result("{}"))(far)
			return near, nil
		}
	})
	defer client.Close()
	if err := client.Ping(t.Context()); !errors.Is(err, errDown) {
		t.Fatalf("got %v", err)
	}
	wantTransportError(t, client.Ping(t.Context()))
	if err := errors.Join(client.Ping(t.Context()), client.Ping(t.Context())); err != nil || dials != 3 {
		t.Fatalf("after %d dials: %v", dials, err)
	}
}

func TestTCPKeepAlivesAreOff(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	conn, err := net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
	if err != nil {
		t.Fatal(err)
	}
	client := New(func(context.Context) (net.Conn, error) { return conn, nil })
	defer client.Close()
	_, connectErr := client.connect(t.Context())
	raw, err := conn.SyscallConn()
	if err := errors.Join(connectErr, err); err != nil {
		t.Fatal(err)
	}
	keepAlive := -1
	_ = raw.Control(func(fd uintptr) { keepAlive, err = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_KEEPALIVE) })
	if keepAlive != 0 {
		t.Fatalf("SO_KEEPALIVE is %d: %v", keepAlive, err)
	}
}

func checkPrintable(t *testing.T, err error) {
	t.Helper()
	if err != nil && (len(err.Error()) > guestproto.MaxMessageBytes || strings.ContainsFunc(err.Error(), unicode.IsControl)) {
		t.Fatalf("unsafe error %q", err)
	}
}

func FuzzAnswer(f *testing.F) {
	for _, answer := range badAnswers {
		f.Add(answer)
	}
	f.Add(join(output(10, "a"), output(20, "b"), result(`{"error":{"code":"limit","message":"\n"}}`)))
	f.Add(join(frame(guestproto.KindReady, ""), frame(guestproto.KindData, "a"), frame(guestproto.KindEOF, "")))
	f.Fuzz(func(t *testing.T, answer []byte) {
		client, next := mockGuest(t, answering(answer)), uint64(10)
		exitCode, err := client.Attach(t.Context(), "p", next, func(o Output) error {
			if o.Offset < next || o.End() <= o.Offset || len(o.Data) > guestproto.MaxDataBytes {
				t.Fatalf("%d bytes at %d after %d", len(o.Data), o.Offset, next)
			}
			next = o.End()
			return nil
		})
		if exitCode < 0 || exitCode > 255 {
			t.Fatalf("exit code %d", exitCode)
		}
		checkPrintable(t, err)
		checkPrintable(t, client.Download(t.Context(), "/f", io.Discard))
		conn, err := client.Dial(t.Context(), 80)
		if err == nil {
			_, err = io.ReadAll(conn)
		}
		checkPrintable(t, err)
	})
}

// FuzzConnection sends garbage below the streams, where yamux reads it.
func FuzzConnection(f *testing.F) {
	f.Add(join([]byte{0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, byte(len(exited))}, exited))
	f.Add([]byte{0, 0, 0, 2, 0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff})
	f.Add([]byte{0, 1, 0, 14, 0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, garbage []byte) {
		client := mockGuest(t, func(conn net.Conn) {
			defer conn.Close()
			_, _ = conn.Read(make([]byte, guestproto.MuxHeaderBytes))
			go func() { _, _ = io.Copy(io.Discard, conn) }()
			_, _ = conn.Write(garbage)
		})
		_, err := client.Attach(t.Context(), "p", 0, ignore)
		checkPrintable(t, err)
	})
}
