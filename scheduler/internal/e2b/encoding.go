package e2b

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// maxMessageBytes bounds every request but a file's content, and each message of a stream.
const maxMessageBytes = 4 << 20

// strictJSON is the only encoding that the SDKs use. A field that it does not know may be an option, and so is refused.
type strictJSON struct{}

func (strictJSON) Name() string { return "json" }

func (strictJSON) Marshal(value any) ([]byte, error) { return json.Marshal(value) }

func (strictJSON) Unmarshal(data []byte, value any) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(value)
	if err == nil && len(bytes.TrimSpace(data[decoder.InputOffset():])) > 0 {
		err = errors.New("more follows its end")
	}
	if err == nil || errors.Is(err, io.EOF) {
		return nil
	}
	if name, unknown := strings.CutPrefix(err.Error(), "json: unknown field "); unknown {
		return cannotHonour("the option "+transport.Clip(name, 64), "leave it out")
	}
	return invalid("cannot read the request: %.256s", err)
}

func readBody(w http.ResponseWriter, r *http.Request, value any) error {
	data, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxMessageBytes))
	if err != nil {
		return invalid("cannot read the request, which may be at most %d bytes: %w", maxMessageBytes, err)
	}
	return strictJSON{}.Unmarshal(data, value)
}

func checkQuery(r *http.Request, known []string) error {
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return invalid("cannot read the query: %w", err)
	}
	for name, values := range query {
		if !slices.Contains(known, name) {
			return cannotHonour("the parameter "+transport.Clip(name, 64), "leave it out")
		}
		if len(values) > 1 {
			return invalid("the parameter %s is given twice", name)
		}
	}
	return nil
}

func reply(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // The caller has hung up if this fails.
}

// empty is a message with no fields.
type empty struct{}

var connectOptions = connect.WithHandlerOptions(connect.WithCodec(strictJSON{}), connect.WithReadMaxBytes(maxMessageBytes), transport.WithoutCompression())

func (e *endpoint) mount(mux *http.ServeMux, procedure string, handler http.Handler) {
	mux.Handle(procedure, e.withAccess(func(w http.ResponseWriter, r *http.Request) error {
		handler.ServeHTTP(w, r)
		return nil
	}))
}

func mountUnary[In, Out any](e *endpoint, mux *http.ServeMux, procedure string, serve func(context.Context, *In) (*Out, error)) {
	e.mount(mux, procedure, connect.NewUnaryHandlerSimple(procedure, func(ctx context.Context, in *In) (*Out, error) {
		out, err := serve(ctx, in)
		return out, forConnect(e.explainVisit(ctx, err))
	}, connectOptions))
}

func mountServerStream[In, Out any](e *endpoint, mux *http.ServeMux, procedure string, serve func(context.Context, *In, *connect.ServerStream[Out]) error) {
	e.mount(mux, procedure, connect.NewServerStreamHandlerSimple(procedure, func(ctx context.Context, in *In, out *connect.ServerStream[Out]) error {
		return forConnect(e.explainVisit(ctx, serve(ctx, in, out)))
	}, connectOptions))
}

func mountClientStream[In any](e *endpoint, mux *http.ServeMux, procedure string, serve func(context.Context, *connect.ClientStream[In]) error) {
	e.mount(mux, procedure, connect.NewClientStreamHandlerSimple(procedure, func(ctx context.Context, in *connect.ClientStream[In]) (*empty, error) {
		return &empty{}, forConnect(e.explainVisit(ctx, serve(ctx, in)))
	}, connectOptions))
}
