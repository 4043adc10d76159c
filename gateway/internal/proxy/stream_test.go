package proxy_test

import (
	"bufio"
	"context"
	"crypto/sha1"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	interop "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/gateway/internal/proxy"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
)

func TestAnEventArrivesBeforeTheNextIsSent(t *testing.T) {
	bothVersions(t, func(t *testing.T, version string) {
		for _, options := range [][]origin.Option{nil, {origin.HTTP1Only}, {origin.Plain}} {
			r := newRig(t, func(c *proxy.Config) { c.Limits.Quiet = time.Hour })
			events := make(chan string)
			server := r.serve(func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Content-Type", "text/event-stream")
				flush(w, "")
				for event := range events {
					flush(w, event)
				}
			}, options...)
			stream := r.guest("s-1", "api", version).start("POST", server.URL+"/events", strings.NewReader("{}"))
			for _, event := range []string{"data: 1\n\n", "data: " + apiKey[:5] + "\n\n", "data: 3\n\n"} {
				events <- event
				expect(t, stream.Body, event)
			}
			close(events)
			stream.finish().want(200, "")
		}
	})
}

func TestAQuietStreamOutlastsEveryDeadline(t *testing.T) {
	t.Parallel()
	const deadline = 5 * time.Second
	r := newRig(t, func(c *proxy.Config) { c.Limits.Handshake, c.Limits.Head = deadline, deadline })
	streams := openStreams(r)

	// These two begin later, so when they have timed out the streams would have too.
	silentGuest := must(r.open("s-1", "api", r.policy.Destinations[0].Url))
	silentNode := must(net.Dial("tcp", r.address))
	defer silentNode.Close()
	for _, conn := range []net.Conn{silentGuest, silentNode} {
		if n, err := conn.Read(make([]byte, 1)); err == nil {
			t.Errorf("read %d bytes", n)
		}
	}
	for _, s := range streams {
		s.exchange(t, "still here\n")
	}
}

func TestAnH2ClientReachesAnHTTP1Origin(t *testing.T) {
	r := newRig(t)
	server := r.serve(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Trailer", "Checksum")
		w.Header().Set("Keep-Alive", "timeout=5")
		fmt.Fprintf(w, "%s %s", request.Proto, must(io.ReadAll(request.Body)))
		w.Header().Set("Checksum", "abc")
	}, origin.HTTP1Only)
	got := r.guest("s-1", "api", h2).start("POST", server.URL+"/x", io.MultiReader(strings.NewReader("body"))).finish()
	got.want(200, "HTTP/1.1 body")
	if got.Proto != h2 || got.Trailer.Get("Checksum") != "abc" || got.Header.Get("Keep-Alive") != "" {
		t.Errorf("got %s with %v and %v", got.Proto, got.Header, got.Trailer)
	}
}

func TestADestinationForGitPushesPrefersHTTP1(t *testing.T) {
	r := newRig(t)
	server := r.serve(hello)
	wantVersion := func(want string, alsoOfferHTTP1 bool) {
		t.Helper()
		g := r.guest("s-1", "api", h2)
		g.Protocols.SetHTTP1(alsoOfferHTTP1)
		if got := g.get(server.URL + "/x"); got.Proto != want {
			t.Errorf("spoke %s, not %s", got.Proto, want)
		}
	}
	wantVersion(h2, true)
	r.change(func(d *pb.Destination) { d.Tools[2].Path = "/acme/app.git/git-receive-pack" })
	wantVersion(h1, true)
	wantVersion(h2, false)
}

func TestRepliesWithoutABody(t *testing.T) {
	bothVersions(t, func(t *testing.T, version string) {
		r := newRig(t)
		server := r.serve(func(w http.ResponseWriter, request *http.Request) {
			w.Header().Set("Etag", `"v1"`)
			http.ServeContent(w, request, "", time.Time{}, strings.NewReader("content"))
		})
		g := r.guest("s-1", "api", version)
		g.get(server.URL+"/x", "If-None-Match", `"v1"`).want(304, "")
		if got := g.start("HEAD", server.URL+"/x", nil).finish(); got.ContentLength != 7 || got.err != nil {
			t.Errorf("got a length of %d, %v", got.ContentLength, got.err)
		}
	})
}

func TestAReplyThatBreaksOffDoesNotLookWhole(t *testing.T) {
	bothVersions(t, func(t *testing.T, version string) {
		r := newRig(t)
		server := r.serve(func(w http.ResponseWriter, _ *http.Request) {
			flush(w, "half\n")
			panic(http.ErrAbortHandler)
		}, origin.HTTP1Only)
		if got := r.guest("s-1", "api", version).get(server.URL + "/x"); got.err == nil {
			t.Errorf("got %q and no error", got.text)
		}
	})
}

// echoService repeats each message, but answers "token" with the caller's, and "stop" by ending the call.
type echoService struct {
	interop.UnimplementedTestServiceServer
}

func (echoService) FullDuplexCall(stream interop.TestService_FullDuplexCallServer) error {
	token := strings.Join(metadata.ValueFromIncomingContext(stream.Context(), "authorization"), ",")
	stream.SetTrailer(metadata.Pairs("seen", token))
	for {
		request, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		switch string(request.Payload.Body) {
		case "stop":
			return status.Error(codes.Aborted, "stopped for "+token)
		case "token":
			request.Payload.Body = []byte(token)
		}
		if err := stream.Send(&interop.StreamingOutputCallResponse{Payload: request.Payload}); err != nil {
			return err
		}
	}
}

func TestGRPCStreamsWithTrailersAndACredential(t *testing.T) {
	r := newRig(t, func(c *proxy.Config) { c.Limits.Quiet = time.Hour })
	service := grpc.NewServer()
	interop.RegisterTestServiceServer(service, echoService{})
	server := origin.Start(t, "api.test", origin.Require("Authorization", "Bearer "+apiKey, service))
	d := anything("api", server)
	d.Tools = []*pb.Tool{
		{Name: "duplex", Method: "POST", Path: "/grpc.testing.TestService/FullDuplexCall", MaxRequestBytes: 1000},
		{Name: "empty", Method: "POST", Path: "/grpc.testing.TestService/EmptyCall"},
	}
	r.grant(d)
	conn := must(grpc.NewClient("passthrough:///"+strings.TrimPrefix(server.URL, "https://"),
		grpc.WithTransportCredentials(credentials.NewTLS(r.guestTLS(""))),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return r.dial("s-1", "api", server.URL) })))
	defer conn.Close()
	client := interop.NewTestServiceClient(conn)
	ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer placeholder")
	say := func(stream interop.TestService_FullDuplexCallClient, text string) (string, error) {
		check(t, stream.Send(&interop.StreamingOutputCallRequest{Payload: &interop.Payload{Body: []byte(text)}}))
		response, err := stream.Recv()
		return string(response.GetPayload().GetBody()), err
	}
	wantStatus := func(err error, code codes.Code, part string) {
		t.Helper()
		if status.Code(err) != code || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v; want %v with %q", err, code, part)
		}
	}

	stream := must(client.FullDuplexCall(ctx))
	for text, want := range map[string]string{"one": "one", apiKey[:5]: apiKey[:5], "token": "Bearer " + stars(apiKey)} {
		if got, err := say(stream, text); got != want {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
	check(t, stream.CloseSend())
	if _, err := stream.Recv(); !errors.Is(err, io.EOF) || fmt.Sprint(stream.Trailer()["seen"]) != "[Bearer "+stars(apiKey)+"]" {
		t.Errorf("ended with %v and %v", err, stream.Trailer())
	}

	_, err := say(must(client.FullDuplexCall(ctx)), "stop")
	wantStatus(err, codes.Aborted, "stopped for Bearer "+stars(apiKey))
	_, err = client.EmptyCall(ctx, &interop.Empty{})
	wantStatus(err, codes.Unimplemented, "EmptyCall")
	_, err = client.UnaryCall(ctx, &interop.SimpleRequest{})
	wantStatus(err, codes.PermissionDenied, "by rule tool")

	stream = must(client.FullDuplexCall(ctx))
	must(say(stream, "small"))
	_, err = say(stream, strings.Repeat("x", 1000))
	wantStatus(err, codes.ResourceExhausted, "by rule size")
}

func TestAGRPCErrorWithNoMessagesStaysOneFrame(t *testing.T) {
	r := newRig(t)
	server := r.serve(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/grpc")
		w.Header().Set("Grpc-Status", "5")
	})
	conn := must(grpc.NewClient("passthrough:///"+strings.TrimPrefix(server.URL, "https://"),
		grpc.WithTransportCredentials(credentials.NewTLS(r.guestTLS(""))),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return r.dial("s-1", "api", server.URL) })))
	defer conn.Close()
	if _, err := interop.NewTestServiceClient(conn).EmptyCall(t.Context(), &interop.Empty{}); status.Code(err) != codes.NotFound {
		t.Errorf("got %v", err)
	}
}

func (r *rig) webSocket(server *origin.Server, path string) *websocket.Conn {
	r.t.Helper()
	config := must(websocket.NewConfig(strings.Replace(server.URL, "https", "wss", 1)+path, server.URL))
	conn, err := websocket.NewClient(config, r.secure("api", server))
	check(r.t, err)
	return conn
}

func TestWebSocketEcho(t *testing.T) {
	r := newRig(t, func(c *proxy.Config) { c.Limits.Quiet = time.Hour })
	server := r.serve(websocket.Handler(func(conn *websocket.Conn) {
		fmt.Fprint(conn, conn.Request().Header.Get("Authorization"))
		for {
			var message string
			if websocket.Message.Receive(conn, &message) != nil || websocket.Message.Send(conn, message) != nil {
				return
			}
		}
	}).ServeHTTP)
	conn := r.webSocket(server, "/chat")
	expect(t, conn, "Bearer "+stars(apiKey))
	for _, message := range []string{"one", apiKey[:5], strings.Repeat("large", 20_000)} {
		send(t, conn, message)
		expect(t, conn, message)
	}
	check(t, conn.Close())
	r.event(func(e proxy.Event) bool { return e.Status == http.StatusSwitchingProtocols && e.Scrubbed })
}

const webSocketKey = "dGhlIHNhbXBsZSBub25jZQ=="

func webSocketRequest(url string) string {
	return "GET /chat HTTP/1.1\r\nHost: " + strings.TrimPrefix(url, "http://") + "\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n" +
		"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Extensions: permessage-deflate\r\nSec-WebSocket-Key: " + webSocketKey + "\r\n\r\n"
}

func switched(key string) string {
	sum := sha1.Sum([]byte(key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
	return "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: " +
		base64.StdEncoding.EncodeToString(sum[:]) + "\r\n\r\n"
}

func readReply(t testing.TB, reader *bufio.Reader) reply {
	t.Helper()
	response, err := http.ReadResponse(reader, nil) //nolint:bodyclose // It ends with its connection.
	check(t, err)
	return reply{t: t, Response: response}.finish()
}

func TestFramesInTheSameWriteAsTheHandshakeSurvive(t *testing.T) {
	const fromServer, fromClient = "\x81\x05first", "\x81\x85\x00\x00\x00\x00early"
	r := newRig(t)
	url := r.serveRaw(func(conn *net.TCPConn) {
		reader := bufio.NewReader(conn)
		request := must(http.ReadRequest(reader))
		if offered := request.Header.Get("Sec-Websocket-Extensions"); offered != "" {
			t.Errorf("the origin was offered %s, which would hide the credential", offered)
		}
		fmt.Fprint(conn, switched(request.Header.Get("Sec-Websocket-Key"))+fromServer)
		frame := make([]byte, len(fromClient))
		must(io.ReadFull(reader, frame))
		fmt.Fprintf(conn, "\x81\x05%s", frame[6:])
	})
	conn := must(r.open("s-1", "api", url))
	send(t, conn, webSocketRequest(url)+fromClient)
	reader := bufio.NewReader(conn)
	readReply(t, reader).want(101, "")
	expect(t, reader, fromServer+"\x81\x05early")
}

func TestSizesHoldOnStreams(t *testing.T) {
	bothVersions(t, func(t *testing.T, version string) {
		r := newRig(t)
		uploaded := make(chan int64, 2)
		server := origin.Start(t, "api.test", http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			switch request.URL.Path {
			case "/upload":
				n, _ := io.Copy(io.Discard, request.Body)
				uploaded <- n
			case "/stream":
				flush(w, "")
				fallthrough
			case "/large":
				fmt.Fprint(w, strings.Repeat("line\n", 21))
			case "/exact":
				flush(w, strings.Repeat("line\n", 20))
			}
		}))
		d := anything("api", server)
		for _, tool := range d.Tools {
			tool.MaxRequestBytes, tool.MaxResponseBytes = 100, 100
		}
		r.grant(d)
		g := r.guest("s-1", "api", version)
		body := func(size int) io.Reader { return strings.NewReader(strings.Repeat("x", size)) }

		g.start("POST", server.URL+"/upload", io.MultiReader(body(100))).finish().want(200, "")
		if n := <-uploaded; n != 100 {
			t.Errorf("the origin got %d bytes", n)
		}
		g.start("POST", server.URL+"/upload", body(101)).finish().wantRefused(413, "size", "101 bytes")
		g.start("POST", server.URL+"/upload", io.MultiReader(body(101))).finish().wantRefused(413, "size", "100 bytes")
		if event := r.event(func(e proxy.Event) bool { return e.Rule == "size" && e.Tool == "post" }); event.BytesSent > 100 {
			t.Errorf("recorded %+v", event)
		}

		g.get(server.URL+"/exact").want(200, strings.Repeat("line\n", 20))
		g.get(server.URL+"/large").wantRefused(403, "response-size", "100 bytes")
		if got := g.get(server.URL + "/stream"); got.err == nil || len(got.text) > 100 {
			t.Errorf("got %d bytes, %v", len(got.text), got.err)
		}
	})
}

func TestSizesHoldOnAWebSocket(t *testing.T) {
	r := newRig(t)
	received := make(chan int64)
	server := origin.Start(t, "api.test", websocket.Handler(func(conn *websocket.Conn) {
		if conn.Request().URL.Path == "/down" {
			fmt.Fprint(conn, strings.Repeat("x", 1000))
			return
		}
		n, _ := io.Copy(io.Discard, conn)
		received <- n
	}))
	d := anything("api", server)
	d.Tools[0].MaxRequestBytes, d.Tools[0].MaxResponseBytes = 100, 100
	r.grant(d)
	down, _ := io.ReadAll(r.webSocket(server, "/down"))
	send(t, r.webSocket(server, "/up"), strings.Repeat("x", 1000))
	if up := <-received; up > 100 || len(down) > 100 {
		t.Errorf("%d bytes went up and %d came down", up, len(down))
	}
	r.refusal("size")
	r.refusal("response-size")
}
