// Package metrics serves what monitoring asks of a daemon: /metrics, /healthz and /readyz, in plain
// HTTP and to anyone who can reach the listener. So nothing here may name a tenant, pool or session.
package metrics

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/rs/zerolog"
)

// Namespace begins the name of each of our metrics.
const Namespace = "bulkhead"

const (
	// maxInFlight bounds the scrapes, and apart from them the checks, that a hung daemon gathers.
	maxInFlight = 4
	// answerTimeout is less than Prometheus's own, so that a daemon that hangs says so.
	answerTimeout = 5 * time.Second
)

// Config describes a daemon to its monitors.
type Config struct {
	// Listener may be nil, and then nothing is served.
	Listener   net.Listener
	Collectors []prometheus.Collector
	// Ready says why the daemon cannot do its job just now.
	Ready func() error
	Log   zerolog.Logger
}

// Start serves until stop is called, which closes the listener. A failure to serve is only logged:
// a daemon that cannot be watched is better than none.
func Start(config Config) (stop func()) {
	if config.Listener == nil {
		return func() {}
	}
	server := &http.Server{
		Handler:        handler(config, answerTimeout),
		ReadTimeout:    answerTimeout,
		WriteTimeout:   2 * answerTimeout,
		IdleTimeout:    2 * time.Minute,
		MaxHeaderBytes: 8 << 10,
	}
	config.Log.Info().Stringer("address", config.Listener.Addr()).Msg("serving metrics")
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		if err := server.Serve(config.Listener); !errors.Is(err, http.ErrServerClosed) {
			config.Log.Error().Err(err).Msg("cannot serve metrics")
		}
	}()
	return func() {
		_ = server.Close()
		<-stopped
	}
}

func handler(config Config, timeout time.Duration) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), Collector(build))
	registry.MustRegister(config.Collectors...)

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxInFlight, Timeout: timeout}))
	mux.Handle("GET /healthz", check(func() error { return nil }, timeout))
	mux.Handle("GET /readyz", check(config.Ready, timeout))
	return mux
}

// check answers "ok", or 503 and the reason.
func check(test func() error, timeout time.Duration) http.HandlerFunc {
	slots := make(chan struct{}, maxInFlight)
	within := func(ctx context.Context) error {
		result := make(chan error, 1)
		select {
		case slots <- struct{}{}:
			go func() {
				result <- test()
				<-slots
			}()
		case <-ctx.Done():
		}
		select {
		case err := <-result:
			return err
		case <-ctx.Done():
			return fmt.Errorf("the daemon did not answer within %s", timeout)
		}
	}
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), timeout)
		defer cancel()
		if err := within(ctx); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}
