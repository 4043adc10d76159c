// Package webhook tells the operator of trips, by signed POSTs to one URL. It hears of a trip only
// after the stop, and never makes its caller wait.
package webhook

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/metrics"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

const (
	signatureHeader = "Bulkhead-Signature"
	minSecretBytes  = 16
	// queueLength bounds each of the two queues.
	queueLength    = 1024
	attemptTimeout = 10 * time.Second
	// The pause doubles after each attempt, so that the last comes about two minutes after the first.
	attempts, firstPause = 8, time.Second
)

// Config says where trips are sent. With no URL, none are.
type Config struct {
	URL    string
	Secret []byte
}

// Check never quotes the URL, which may hold a token.
func (c Config) Check() error {
	if c.URL == "" && len(c.Secret) == 0 {
		return nil
	}
	parsed, err := url.Parse(c.URL)
	if err != nil || parsed.Hostname() == "" || parsed.Scheme != "https" && (parsed.Scheme != "http" || !isLoopback(parsed.Hostname())) {
		return errors.New("cannot use that --webhook-url: write an https URL, or an http one to a loopback address")
	}
	if len(c.Secret) < minSecretBytes {
		return fmt.Errorf("cannot sign for the webhook: its secret needs %d bytes or more; make one with `openssl rand -hex 32`, and pass --webhook-secret-file", minSecretBytes)
	}
	return nil
}

func isLoopback(host string) bool {
	address, _ := netip.ParseAddr(host)
	return address.IsLoopback()
}

// Sender outlasts terms of leadership, so a deposed leader still delivers what it took.
type Sender struct {
	config     Config
	log        zerolog.Logger
	client     *http.Client
	firstPause time.Duration
	// Each has a worker, so that no stop waits behind what was only logged.
	stops, logged chan *pb.Trip

	mu       sync.Mutex
	outcomes map[string]uint64
}

// New takes a Config that has passed Check. Nothing is sent until Run.
func New(config Config, log zerolog.Logger) *Sender {
	return &Sender{
		config: config, log: log, firstPause: firstPause, stops: make(chan *pb.Trip, queueLength), logged: make(chan *pb.Trip, queueLength),
		client:   &http.Client{Timeout: attemptTimeout, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }},
		outcomes: map[string]uint64{"delivered": 0, "failed": 0, "dropped": 0},
	}
}

// Send queues a trip, or drops it if its queue is full.
func (s *Sender) Send(trip *pb.Trip) {
	if s.config.URL == "" {
		return
	}
	queue := s.stops
	if trip.GetAction() == api.ActionLog {
		queue = s.logged
	}
	select {
	case queue <- trip:
	default:
		s.count("dropped")
	}
}

// Run delivers until ctx ends. What is then queued is lost.
func (s *Sender) Run(ctx context.Context) {
	var workers sync.WaitGroup
	for _, queue := range []chan *pb.Trip{s.stops, s.logged} {
		workers.Go(func() {
			for {
				select {
				case trip := <-queue:
					s.deliver(ctx, trip)
				case <-ctx.Done():
					return
				}
			}
		})
	}
	workers.Wait()
}

func (s *Sender) deliver(ctx context.Context, trip *pb.Trip) {
	for attempt := 1; ; attempt++ {
		again, err := s.post(ctx, trip)
		if err == nil {
			s.count("delivered")
			return
		}
		if !again || attempt == attempts || ctx.Err() != nil {
			s.count("failed")
			s.log.Error().Err(err).Str("trip", trip.GetId()).Str("session", trip.GetSession()).Int("attempts", attempt).Msg("cannot deliver a trip to the webhook")
			return
		}
		select {
		case <-time.After(s.firstPause << (attempt - 1)):
		case <-ctx.Done():
		}
	}
}

// post also says whether another attempt could end differently.
func (s *Sender) post(ctx context.Context, trip *pb.Trip) (again bool, err error) {
	body, err := transport.JSON.Marshal(trip)
	if err != nil {
		return false, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.config.URL, bytes.NewReader(body))
	if err != nil {
		return false, errors.Unwrap(err) // Without the URL.
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set(signatureHeader, sign(s.config.Secret, time.Now(), body))
	response, err := s.client.Do(request)
	if err != nil {
		return true, errors.Unwrap(err)
	}
	defer response.Body.Close()
	if status := response.StatusCode; status/100 != 2 {
		return status >= 500 || status == http.StatusRequestTimeout || status == http.StatusTooManyRequests, fmt.Errorf("it answered with status %d", status)
	}
	return false, nil
}

// sign covers the time too, so that a receiver can refuse a replay.
func sign(secret []byte, now time.Time, body []byte) string {
	mac := hmac.New(sha256.New, secret)
	fmt.Fprintf(mac, "%d.%s", now.Unix(), body)
	return fmt.Sprintf("t=%d,v1=%x", now.Unix(), mac.Sum(nil))
}

func (s *Sender) count(outcome string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.outcomes[outcome]++
}

// Collect is a metrics.Collector.
func (s *Sender) Collect(scrape metrics.Scrape) {
	s.mu.Lock()
	defer s.mu.Unlock()
	scrape.Counters("webhook_trips_total", "Trips that this server delivered to the webhook, gave up on, or had no room for.", "outcome", s.outcomes)
	scrape.Gauge("webhook_queue_depth", "Trips that wait for the webhook.", float64(len(s.stops)+len(s.logged)))
}
