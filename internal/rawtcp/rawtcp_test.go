package rawtcp

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"syscall"
	"testing"

	"golang.org/x/net/nettest"
)

func pipe() (near, far net.Conn, stop func(), _ error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, nil, nil, err
	}
	defer listener.Close()
	if near, err = net.Dial("tcp", listener.Addr().String()); err != nil {
		return nil, nil, nil, err
	}
	if far, err = listener.Accept(); err != nil {
		return nil, nil, nil, errors.Join(err, near.Close())
	}
	return Wrap(near), Wrap(far), func() { _, _ = near.Close(), far.Close() }, nil
}

func mustPipe(t *testing.T) (near, far *Conn) {
	t.Helper()
	a, b, stop, err := pipe()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(stop)
	return a.(*Conn), b.(*Conn)
}

func TestIsANetConn(t *testing.T) { nettest.TestConn(t, pipe) }

func TestAWriteLargerThanTheKernelsBuffersArrivesWhole(t *testing.T) {
	near, far := mustPipe(t)
	sent := make([]byte, 8<<20)
	_, _ = rand.Read(sent)
	go func() {
		_, _ = near.Write(sent) // What is read tells.
		_ = near.CloseWrite()
	}()
	if got, err := io.ReadAll(far); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("read %d bytes of %d, or other ones: %v", len(got), len(sent), err)
	}
}

func TestAPollingReadDoesNotWait(t *testing.T) {
	near, far := mustPipe(t)
	near.SetPolling(true)
	if n, err := near.Read(make([]byte, 1)); n != 0 || !errors.Is(err, ErrNothingYet) {
		t.Errorf("read %d bytes, %v", n, err)
	}
	near.SetPolling(false)
	go func() { _, _ = far.Write([]byte("x")) }()
	if n, err := near.Read(make([]byte, 1)); n != 1 || err != nil {
		t.Errorf("read %d bytes, %v", n, err)
	}
}

func TestErrorsAreThoseOfPackageNet(t *testing.T) {
	near, far := mustPipe(t)
	expect := func(err error, op string, cause error) {
		t.Helper()
		if failure, ok := errors.AsType[*net.OpError](err); !ok || failure.Op != op || !errors.Is(err, cause) {
			t.Errorf("got %v, want a %s that failed with %v", err, op, cause)
		}
	}
	_, _ = far.SetLinger(0), far.Close()
	_, err := near.Read(make([]byte, 1))
	expect(err, "read", syscall.ECONNRESET)
	_, err = near.Write([]byte("x"))
	expect(err, "write", syscall.EPIPE)
	_, err = far.Read(make([]byte, 1))
	expect(err, "read", net.ErrClosed)
}
