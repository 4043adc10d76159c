package cluster

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"io"
	stdlog "log"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"strings"
	"sync"
	"sync/atomic"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
)

// maxForwarded is how many certificates of followers' callers are kept parsed, at about 5 KiB each.
const maxForwarded = 1 << 14

// A follower tells the leader who called it. These count only on a connection from a server.
const (
	callerAddressHeader     = "Bulkhead-Caller-Address"
	callerCertificateHeader = "Bulkhead-Caller-Certificate"
)

// unwrap gives a forwarded request the address and certificate of the caller, in place of the
// follower's, so that nothing behind the router can tell the difference.
func (r *router) unwrap(request *http.Request) (_ *http.Request, forwarded bool, err error) {
	address := request.Header.Get(callerAddressHeader)
	if address == "" || !fromServer(request.TLS) {
		return request, false, nil
	}
	original, connection := request.WithContext(request.Context()), *request.TLS
	original.RemoteAddr, original.TLS = address, &connection
	connection.PeerCertificates, connection.VerifiedChains = nil, nil
	if encoded := request.Header.Get(callerCertificateHeader); encoded != "" {
		leaf, err := r.parseForwarded(encoded)
		if err != nil {
			return request, true, transport.Errorf(connect.CodeInternal, "cannot read the certificate that a server passed on: %w", err)
		}
		connection.PeerCertificates, connection.VerifiedChains = []*x509.Certificate{leaf}, [][]*x509.Certificate{{leaf}}
	}
	return original, true, nil
}

// parseForwarded remembers certificates, since a node shows the same one with every call.
func (r *router) parseForwarded(encoded string) (*x509.Certificate, error) {
	if leaf, known := r.forwarded.Get(encoded); known {
		return leaf.(*x509.Certificate), nil
	}
	der, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	if err == nil {
		r.forwarded.Add(encoded, leaf)
	}
	return leaf, err
}

// forward passes a call to the leader as it is, whatever its protocol, so a follower need not know
// the procedure. It returns an error only if it has written nothing.
func forward(to *route, w http.ResponseWriter, request *http.Request) error {
	return interruptible(within(to.open, request).Context(), func(ctx context.Context) (failure error) {
		var sent atomic.Bool
		ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { sent.Store(true) }})
		proxy := httputil.ReverseProxy{
			Transport: to.line, Rewrite: asCaller, ModifyResponse: keepWhole, ErrorLog: quiet, BufferPool: copyBuffers{},
			ErrorHandler: func(http.ResponseWriter, *http.Request, error) {
				if failure = raftstore.NoLeader("cannot reach " + NameOf(to.leader)); sent.Load() {
					failure = cutShort(errLeaderLost)
				}
			},
		}
		proxy.ServeHTTP(w, request.WithContext(ctx))
		return failure
	})
}

var (
	errLeaderLost = errors.New("the leader was lost")
	quiet         = stdlog.New(io.Discard, "", 0)
)

// copyBuffers spare the proxy a new one for each call, of which a pause brings one from every node.
type copyBuffers struct{}

type copyBuffer = [16 << 10]byte

var spareBuffers = sync.Pool{New: func() any { return new(copyBuffer) }}

func (copyBuffers) Get() []byte { return spareBuffers.Get().(*copyBuffer)[:] }

func (copyBuffers) Put(buffer []byte) { spareBuffers.Put((*copyBuffer)(buffer)) }

func asCaller(r *httputil.ProxyRequest) {
	r.Out.URL.Scheme, r.Out.URL.Host = "https", "bulkhead"
	r.Out.Header.Set(callerAddressHeader, r.In.RemoteAddr)
	r.Out.Header.Del(callerCertificateHeader)
	if chains := r.In.TLS.VerifiedChains; len(chains) > 0 {
		r.Out.Header.Set(callerCertificateHeader, base64.StdEncoding.EncodeToString(chains[0][0].Raw))
	}
}

// keepWhole sees to it that the caller gets whole messages and then a proper error, should the
// leader be lost half way. A reset stream would read as an internal error, which nobody retries.
func keepWhole(response *http.Response) error {
	kind := response.Header.Get("Content-Type")
	if strings.HasPrefix(kind, "application/connect+") || strings.HasPrefix(kind, "application/grpc") {
		response.Body = &messages{ReadCloser: response.Body, response: response}
		return nil
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	response.Body = io.NopCloser(bytes.NewReader(body))
	return err
}

// Connect, gRPC and gRPC-Web frame each message with a byte of flags and four of length.
const (
	framePrefixBytes = 5
	connectEndFlag   = 0x02
	grpcWebEndFlag   = 0x80
)

type messages struct {
	io.ReadCloser
	response *http.Response
	pending  bytes.Buffer
	ended    bool
}

func (m *messages) Read(into []byte) (int, error) {
	if m.pending.Len() == 0 && !m.ended {
		m.next()
	}
	return m.pending.Read(into)
}

func (m *messages) next() {
	read, err := io.CopyN(&m.pending, m.ReadCloser, framePrefixBytes)
	if read == 0 && errors.Is(err, io.EOF) {
		m.ended = true
		return
	}
	if err == nil {
		prefix := m.pending.Bytes()
		m.ended = prefix[0]&(connectEndFlag|grpcWebEndFlag) != 0
		_, err = io.CopyN(&m.pending, m.ReadCloser, int64(binary.BigEndian.Uint32(prefix[1:])))
	}
	if err != nil {
		m.pending.Reset()
		m.endUnavailable()
	}
}

func (m *messages) endUnavailable() {
	const text = "the leader was lost; try again"
	frame := func(flags byte, content string) {
		m.pending.Write(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(content))))
		m.pending.WriteString(content)
	}
	switch kind := m.response.Header.Get("Content-Type"); {
	case strings.HasPrefix(kind, "application/connect+"):
		frame(connectEndFlag, `{"error":{"code":"unavailable","message":"`+text+`"}}`)
	case strings.HasPrefix(kind, "application/grpc-web"):
		frame(grpcWebEndFlag, "grpc-status: 14\r\ngrpc-message: "+text+"\r\n")
	default:
		m.response.Trailer = http.Header{"Grpc-Status": {"14"}, "Grpc-Message": {text}}
	}
	m.ended = true
}
