package rig

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	_ "net/http/pprof" // For serveProfiles.
	"net/url"
	"os"
	"runtime"
	"runtime/pprof"
)

func (s *Server) profileSocket() string { return s.Dir + ".pprof" }

// serveProfiles serves net/http/pprof, and a CPU profile that lasts for as long as its caller wants.
func serveProfiles(socket string) {
	http.HandleFunc("/begin", func(w http.ResponseWriter, r *http.Request) {
		file, err := os.Create(r.FormValue("file")) // The process ends before it would have opened many.
		if err == nil {
			err = pprof.StartCPUProfile(file)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	})
	http.HandleFunc("/end", func(w http.ResponseWriter, _ *http.Request) {
		pprof.StopCPUProfile()
		runtime.GC()
		_ = pprof.WriteHeapProfile(w)
	})
	_ = os.Remove(socket)
	if listener, err := net.Listen("unix", socket); err == nil {
		go http.Serve(listener, nil) //nolint:errcheck // it ends with the process
	}
}

// Profile writes the server's profiles of work to prefix.cpu and prefix.heap.
func (s *Server) Profile(ctx context.Context, prefix string, work func() error) error {
	if _, err := s.askProfiler(ctx, "/begin?"+url.Values{"file": {prefix + ".cpu"}}.Encode()); err != nil {
		return err
	}
	workErr := work()
	heap, err := s.askProfiler(ctx, "/end")
	return errors.Join(workErr, err, os.WriteFile(prefix+".heap", heap, 0o644))
}

func (s *Server) askProfiler(ctx context.Context, path string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://server"+path, nil)
	if err != nil {
		return nil, err
	}
	response, err := (&http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", s.profileSocket())
	}}).RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("cannot profile %s: %s", s.Name, body)
	}
	return body, err
}
