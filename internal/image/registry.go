package image

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// stallTimeout ends a request that makes no progress. A slow download may take as long as it needs.
const stallTimeout = 2 * time.Minute

const maxRedirects = 10

var (
	errStalled = errors.New("the registry stopped answering")

	errorCode = regexp.MustCompile(`^[A-Z_]{1,32}$`)
	// urlQuery is where a redirect to a blob carries its signature.
	urlQuery = regexp.MustCompile(`\?[^\s"]+`)
)

// registryStore is one repository of a registry.
type registryStore struct {
	repository   name.Repository
	login        login
	puller       *remote.Puller
	stallTimeout time.Duration
}

func newRegistryStore(repository string, credentials Credentials) (*registryStore, error) {
	parsed, err := name.NewRepository(repository)
	if err != nil {
		return nil, err
	}
	login, err := credentials.loginFor(parsed)
	if err != nil {
		return nil, err
	}
	puller, err := remote.NewPuller(remote.WithAuthFromKeychain(login.keychain), remote.WithUserAgent("bulkhead"),
		remote.WithTransport(redirectLimit{remote.DefaultTransport}))
	if err != nil {
		return nil, err
	}
	return &registryStore{repository: parsed, login: login, puller: puller, stallTimeout: stallTimeout}, nil
}

func (r *registryStore) resolve(ctx context.Context, tag string) (v1.Hash, error) {
	found, err := r.get(ctx, r.repository.Tag(cmp.Or(tag, name.DefaultTag)))
	if err != nil {
		return v1.Hash{}, err
	}
	return found.Digest, nil
}

func (r *registryStore) openManifest(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	found, err := r.get(ctx, r.repository.Digest(digest.String()))
	if err != nil {
		return nil, err
	}
	return io.NopCloser(bytes.NewReader(found.Manifest)), nil
}

func (r *registryStore) get(ctx context.Context, reference name.Reference) (*remote.Descriptor, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, r.stallTimeout, errStalled)
	defer cancel()
	found, err := r.puller.Get(ctx, reference)
	return found, r.explain(ctx, err)
}

// openBlob asks the registry alone, whatever URLs a manifest gives for the blob.
func (r *registryStore) openBlob(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	watchdog := time.AfterFunc(r.stallTimeout, func() { cancel(errStalled) })
	stop := func() {
		watchdog.Stop()
		cancel(nil)
	}

	var body io.ReadCloser
	layer, err := r.puller.Layer(ctx, r.repository.Digest(digest.String()))
	if err == nil {
		body, err = layer.Compressed()
	}
	if err != nil {
		defer stop()
		return nil, r.explain(ctx, err)
	}
	return &download{body: body, progress: func() { watchdog.Reset(r.stallTimeout) }, stop: stop}, nil
}

// explain drops the body of a registry's answer, which may repeat a password or a token: the error
// goes to logs and to whoever can see the session.
func (r *registryStore) explain(ctx context.Context, err error) error {
	if err == nil {
		return nil
	} else if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	answer, ok := errors.AsType[*transport.Error](err)
	if !ok {
		// A token service's answer that makes no sense is quoted after the first line.
		text, _, _ := strings.Cut(err.Error(), ":\n")
		return errors.New(r.login.redact(urlQuery.ReplaceAllString(text, "")))
	}
	text := fmt.Sprintf("the registry answered %d %s", answer.StatusCode, http.StatusText(answer.StatusCode))
	if len(answer.Errors) > 0 && errorCode.MatchString(string(answer.Errors[0].Code)) {
		text += fmt.Sprintf(" (%s)", r.login.redact(string(answer.Errors[0].Code)))
	}
	if answer.StatusCode == http.StatusUnauthorized || answer.StatusCode == http.StatusForbidden {
		text += "; check the name, or " + r.login.advice
	}
	return errors.New(text)
}

// redirectLimit ends a loop of redirects, which the library would follow at full speed.
type redirectLimit struct{ http.RoundTripper }

func (l redirectLimit) RoundTrip(request *http.Request) (*http.Response, error) {
	hops := 0
	for r := request; r.Response != nil; r = r.Response.Request {
		hops++
	}
	if hops > maxRedirects {
		return nil, fmt.Errorf("more than %d redirects", maxRedirects)
	}
	return l.RoundTripper.RoundTrip(request)
}

// download is a blob's body that reports its progress.
type download struct {
	body           io.ReadCloser
	progress, stop func()
}

func (d *download) Read(p []byte) (int, error) {
	d.progress()
	return d.body.Read(p)
}

func (d *download) Close() error {
	defer d.stop()
	return d.body.Close()
}
