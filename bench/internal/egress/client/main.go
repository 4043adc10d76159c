// Command client makes a fixed number of HTTPS requests, and fails unless each gets the whole reply. The same
// program calls Bulkhead from inside a session, and its peers from the host.
package main

import (
	"context"
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

const patience = time.Minute

var (
	url        = flag.String("url", "", "what to get; $SSL_CERT_FILE says whom to trust")
	via        = flag.String("via", "", "the IP:PORT to connect to, in place of the URL's")
	requests   = flag.Int64("requests", 1, "how many in all")
	callers    = flag.Int("callers", 1, "how many at once")
	replyBytes = flag.Int64("reply-bytes", 0, "the size that each reply must have")
	http2      = flag.Bool("http2", false, "speak only HTTP/2, in place of HTTP/1.1")
	reconnect  = flag.Bool("reconnect", false, "open a connection for each request")
)

func main() {
	flag.Parse()
	transport := newTransport()
	var begun atomic.Int64
	group, ctx := errgroup.WithContext(context.Background())
	for range *callers {
		group.Go(func() error {
			for begun.Add(1) <= *requests {
				if err := get(ctx, transport); err != nil {
					return err
				}
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func newTransport() *http.Transport {
	var protocols http.Protocols
	protocols.SetHTTP1(!*http2)
	protocols.SetHTTP2(*http2)
	return &http.Transport{
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			if *via != "" {
				address = *via
			}
			return new(net.Dialer).DialContext(ctx, network, address)
		},
		// Every proxy here has this key exchange, and not all have Go's first choice.
		TLSClientConfig:     &tls.Config{MinVersion: tls.VersionTLS13, CurvePreferences: []tls.CurveID{tls.X25519}},
		Protocols:           &protocols,
		MaxConnsPerHost:     *callers,
		MaxIdleConnsPerHost: *callers,
		DisableKeepAlives:   *reconnect,
	}
}

func get(ctx context.Context, transport *http.Transport) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, *url, nil)
	if err != nil {
		return err
	}
	request.Header.Set("Accept", "application/json")
	request.Header.Set("Authorization", "Bearer placeholder")
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		reason, _ := io.ReadAll(io.LimitReader(response.Body, 512))
		return fmt.Errorf("got %s: %s", response.Status, reason)
	}
	size, err := io.Copy(io.Discard, response.Body)
	if err == nil && (size != *replyBytes || (response.ProtoMajor == 2) != *http2) {
		err = fmt.Errorf("got %d bytes over %s", size, response.Proto)
	}
	return err
}
