package cli

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/archive"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// Upload keeps the guest's files in guest/ of the test's directory.
func (f *fakeFleet) Upload(ctx context.Context, stream *connect.ClientStream[pb.UploadRequest]) (*pb.UploadResponse, error) {
	if !stream.Receive() {
		return nil, stream.Err()
	}
	first := stream.Msg()
	if err := f.needRunning(ctx, first.Session); err != nil {
		return nil, err
	}
	tar := bytes.NewBuffer(first.Data)
	for stream.Receive() {
		if len(stream.Msg().Data) > api.MaxChunkBytes {
			return nil, errors.New("chunk too large")
		}
		tar.Write(stream.Msg().Data)
	}
	return &pb.UploadResponse{}, archive.Unpack(tar, filepath.Join(f.dir, "guest", first.Path), archive.Options{})
}

// Download answers for /other with a file of another name, as a hostile guest might.
func (f *fakeFleet) Download(_ context.Context, request *pb.DownloadRequest, stream *connect.ServerStream[pb.DownloadResponse]) error {
	var tar bytes.Buffer
	if err := archive.Pack(&tar, filepath.Join(f.dir, "guest", strings.Replace(request.Path, "/other", "/.profile", 1))); err != nil {
		return transport.Errorf(connect.CodeNotFound, "the guest has no %s", request.Path)
	}
	for chunk := range slices.Chunk(tar.Bytes(), api.MaxChunkBytes) {
		if err := stream.Send(&pb.DownloadResponse{Data: chunk}); err != nil {
			return err
		}
	}
	return nil
}

// Forward has one open port, 7, which sends back all of its input once that has ended.
func (f *fakeFleet) Forward(_ context.Context, stream *connect.BidiStream[pb.ForwardRequest, pb.ForwardResponse]) error {
	request, err := stream.Receive()
	if request.GetPort() != 7 {
		_, _ = stream.Receive() // Once the test has sent something, its dial is over and cannot take the reset.
		return transport.Errorf(connect.CodeFailedPrecondition, "nothing listens on port %d", request.GetPort())
	}
	var input []byte
	for err = errors.Join(err, stream.Send(&pb.ForwardResponse{})); err == nil; request, err = stream.Receive() {
		input = append(input, request.Data...)
	}
	return stream.Send(&pb.ForwardResponse{Data: input})
}

func TestCopyBothWays(t *testing.T) {
	f := fleetWithRunningSession(t)
	large := strings.Repeat("0123456789", 150_000)
	f.write("data/a:b/large", large)
	f.write("guest/.profile", "planted")
	f.command("session cp data s1:/").exits(0).prints("")
	f.command("session cp data/a:b s1:/renamed").exits(0)
	f.command("session cp s1:/data/ back").exits(0)
	equal(t, f.read("guest/renamed/large") == large, true)
	equal(t, f.read("back/a:b/large") == large, true)

	f.command("session cp s1:/data small --max-size 1MiB").exits(1, "raise --max-size")
	f.command("session cp s1:/absent .").exits(1, "bulkhead: cannot copy s1:/absent: the guest has no /absent\n")
	f.command("session cp absent s1:/").exits(1, "no such file")

	f.command("session cp s1:/other .").exits(1)
	f.command("session cp s1:. .").exits(1, "gives the copy no name")
	if _, err := os.Lstat(filepath.Join(f.dir, ".profile")); err == nil {
		t.Error("the guest chose the name of a local file")
	}

	f.setState("s1", api.SessionPaused)
	f.command("session cp data s1:/").exits(1, "session s1 is paused")
}

func (f *fakeFleet) startForward(ports string) (forward *invocation, dial func() *net.TCPConn) {
	forward = f.command("session port-forward s1 " + ports).start()
	forward.stdout.await(f.t, "of session s1\n")
	address := strings.Fields(forward.stdout.String())[1]
	if !strings.HasPrefix(address, "127.0.0.1:") {
		f.t.Fatalf("listens on %s", address)
	}
	return forward, func() *net.TCPConn {
		conn, err := net.Dial("tcp", address)
		must(f.t, err)
		f.t.Cleanup(func() { _ = conn.Close() })
		return conn.(*net.TCPConn)
	}
}

func TestForwardCarriesHalfClosedConnectionsUntilInterrupted(t *testing.T) {
	f := fleetWithRunningSession(t)
	forward, dial := f.startForward("0:7")
	dial() // Stays open and idle, and must hold up neither the next one nor the exit.
	conn, sent := dial(), strings.Repeat("ping", 50_000)
	_, err := io.WriteString(conn, sent)
	must(t, errors.Join(err, conn.CloseWrite()))
	got, err := io.ReadAll(conn)
	must(t, err)
	equal(t, string(got) == sent, true)

	must(t, forward.Process.Signal(syscall.SIGINT))
	equal(t, forward.exits(0).stderr.String(), "")
}

func TestForwardOutlivesARefusalButNotTheSession(t *testing.T) {
	f := fleetWithRunningSession(t)
	forward, dial := f.startForward("0:8")
	conn := dial()
	_, err := io.WriteString(conn, "ping")
	must(t, err)
	if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("a refused connection ended with %v, want a reset", err)
	}
	forward.stderr.await(t, "nothing listens on port 8")
	f.setState("s1", api.SessionRevoked)
	forward.exits(1, "session s1 is revoked")
}
