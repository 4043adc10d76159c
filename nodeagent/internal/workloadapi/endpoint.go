package workloadapi

import (
	"bytes"
	"context"
	"crypto/x509"
	"slices"
	"time"

	"connectrpc.com/connect"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"github.com/spiffe/go-spiffe/v2/svid/jwtsvid"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// recheckPeriod is how often a stream looks for a newer SVID or bundle, which costs little until one is due.
	recheckPeriod = time.Second
	fetchTimeout  = 10 * time.Second
)

// endpoint is one session's Workload API on one listener.
type endpoint struct {
	workload.UnimplementedSpiffeWorkloadAPIServer
	*session
	guest bool
}

// admit demands the header that the specification does, which a request forged through a browser or proxy lacks.
func (e *endpoint) admit(ctx context.Context) error {
	if !slices.Equal(metadata.ValueFromIncomingContext(ctx, "workload.spiffe.io"), []string{"true"}) {
		return status.Error(codes.InvalidArgument, `the call needs the metadata "workload.spiffe.io: true"`)
	}
	if !e.calls.Allow() {
		return status.Errorf(codes.Unavailable, "a session may make %d calls a second; keep a stream open, and reuse tokens", callsPerSecond)
	}
	return nil
}

func (e *endpoint) admitUnary(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if err := e.admit(ctx); err != nil {
		return nil, err
	}
	return next(ctx, request)
}

func (e *endpoint) admitStream(server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
	if err := e.admit(stream.Context()); err != nil {
		return err
	}
	return next(server, stream)
}

// answer works out a response, and gives it only if the session's standing has not changed meanwhile.
// The channel closes when it does change.
func answer[R any](ctx context.Context, e *endpoint, respond func(context.Context, *standing) (R, error)) (none R, _ <-chan struct{}, _ error) {
	for {
		now := e.present()
		switch {
		case !now.open:
			return none, nil, status.Error(codes.PermissionDenied, "the session is paused or ending, or its node has no lease")
		case e.guest && !now.inGuest:
			return none, nil, status.Error(codes.PermissionDenied, "the session's pool no longer has workload_api")
		}
		fetching, cancel := context.WithTimeout(ctx, fetchTimeout)
		go func() {
			select {
			case <-now.over:
				cancel()
			case <-fetching.Done():
			}
		}()
		response, err := respond(fetching, now)
		cancel()
		if e.present() == now {
			return response, now.over, asStatus(err)
		}
	}
}

func asStatus(err error) error {
	if _, ok := status.FromError(err); ok {
		return err
	}
	if code := connect.CodeOf(err); code == connect.CodePermissionDenied || code == connect.CodeFailedPrecondition {
		return status.Errorf(codes.PermissionDenied, "the servers refuse: %v", err)
	}
	// The cause would name the servers, which is none of a guest's business.
	return status.Error(codes.Unavailable, "the node cannot reach the servers just now")
}

// follow sends the whole state at once, and again whenever it has changed.
func follow[R any, M interface {
	*R
	proto.Message
}](e *endpoint, stream grpc.ServerStreamingServer[R], respond func(context.Context, *standing) (M, error)) error {
	var sent M
	for ctx := stream.Context(); ctx.Err() == nil; {
		response, over, err := answer(ctx, e, respond)
		if err == nil && (sent == nil || !proto.Equal(response, sent)) {
			sent, err = response, stream.Send(response)
		}
		if err != nil {
			return err
		}
		select {
		case <-over:
		case <-time.After(recheckPeriod):
		case <-ctx.Done():
		}
	}
	return nil
}

func roots(bundle *spiffebundle.Bundle) (der []byte) {
	for _, root := range bundle.X509Authorities() {
		der = append(der, root.Raw...)
	}
	return der
}

func (e *endpoint) FetchX509SVID(_ *workload.X509SVIDRequest, stream grpc.ServerStreamingServer[workload.X509SVIDResponse]) error {
	return follow(e, stream, func(ctx context.Context, now *standing) (*workload.X509SVIDResponse, error) {
		if len(now.grants) == 0 {
			return nil, status.Error(codes.PermissionDenied, "the session's pool was granted no destination, so it has no identity")
		}
		bundle, err := e.identities.Bundle(ctx)
		if err != nil {
			return nil, err
		}
		response := &workload.X509SVIDResponse{}
		for _, grant := range now.grants {
			svid, err := e.identities.X509(ctx, e.id, grant.GetDestination())
			if err != nil {
				return nil, err
			}
			key, err := x509.MarshalPKCS8PrivateKey(svid.PrivateKey)
			if err != nil {
				return nil, err
			}
			response.Svids = append(response.Svids, &workload.X509SVID{
				SpiffeId: svid.Leaf.URIs[0].String(), X509Svid: bytes.Join(svid.Certificate, nil), X509SvidKey: key,
				Bundle: roots(bundle), Hint: grant.GetDestination(),
			})
		}
		return response, nil
	})
}

func (e *endpoint) FetchX509Bundles(_ *workload.X509BundlesRequest, stream grpc.ServerStreamingServer[workload.X509BundlesResponse]) error {
	return follow(e, stream, func(ctx context.Context, _ *standing) (*workload.X509BundlesResponse, error) {
		bundle, err := e.identities.Bundle(ctx)
		if err != nil {
			return nil, err
		}
		return &workload.X509BundlesResponse{Bundles: map[string][]byte{bundle.TrustDomain().IDString(): roots(bundle)}}, nil
	})
}

func (e *endpoint) FetchJWTBundles(_ *workload.JWTBundlesRequest, stream grpc.ServerStreamingServer[workload.JWTBundlesResponse]) error {
	var last *spiffebundle.Bundle
	var response *workload.JWTBundlesResponse
	return follow(e, stream, func(ctx context.Context, _ *standing) (*workload.JWTBundlesResponse, error) {
		bundle, err := e.identities.Bundle(ctx)
		// Keys are marshalled in no fixed order, so the same bundle would otherwise look like news.
		if err != nil || last != nil && bundle.JWTBundle().Equal(last.JWTBundle()) {
			return response, err
		}
		keys, err := spiffebundle.FromJWTBundle(bundle.JWTBundle()).Marshal()
		last, response = bundle, &workload.JWTBundlesResponse{Bundles: map[string][]byte{bundle.TrustDomain().IDString(): keys}}
		return response, err
	})
}

func (e *endpoint) FetchJWTSVID(ctx context.Context, request *workload.JWTSVIDRequest) (*workload.JWTSVIDResponse, error) {
	if len(request.GetAudience()) != 1 {
		return nil, status.Error(codes.InvalidArgument, "name exactly one audience: the origin of a destination, such as https://tickets.example.test")
	}
	response, _, err := answer(ctx, e, func(ctx context.Context, now *standing) (*workload.JWTSVIDResponse, error) {
		if id := request.GetSpiffeId(); id != "" && id != now.spiffeID {
			return nil, status.Errorf(codes.PermissionDenied, "this session's tokens are for %s", now.spiffeID)
		}
		at := slices.IndexFunc(now.grants, func(g *wire.Grant) bool { return g.GetOrigin() == request.GetAudience()[0] })
		if at < 0 {
			return nil, status.Error(codes.PermissionDenied, "the audience is not the origin of a destination that the session's pool was granted")
		}
		destination := now.grants[at].GetDestination()
		token, err := e.identities.JWT(ctx, e.id, destination)
		return &workload.JWTSVIDResponse{Svids: []*workload.JWTSVID{{SpiffeId: now.spiffeID, Svid: token, Hint: destination}}}, err
	})
	return response, err
}

func (e *endpoint) ValidateJWTSVID(ctx context.Context, request *workload.ValidateJWTSVIDRequest) (*workload.ValidateJWTSVIDResponse, error) {
	if request.GetAudience() == "" || request.GetSvid() == "" {
		return nil, status.Error(codes.InvalidArgument, "an audience and a token are required")
	}
	response, _, err := answer(ctx, e, func(ctx context.Context, _ *standing) (*workload.ValidateJWTSVIDResponse, error) {
		bundle, err := e.identities.Bundle(ctx)
		if err != nil {
			return nil, err
		}
		svid, err := jwtsvid.ParseAndValidate(request.GetSvid(), bundle, []string{request.GetAudience()})
		if err != nil {
			return nil, status.Error(codes.InvalidArgument, err.Error())
		}
		// go-spiffe allows a minute's grace.
		if !time.Now().Before(svid.Expiry) {
			return nil, status.Error(codes.InvalidArgument, "the token has expired")
		}
		claims, err := structpb.NewStruct(svid.Claims)
		return &workload.ValidateJWTSVIDResponse{SpiffeId: svid.ID.String(), Claims: claims}, err
	})
	return response, err
}
