package rig

import (
	"bytes"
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
		runtime.GC()
		if err == nil {
			err = errors.Join(pprof.WriteHeapProfile(w), pprof.StartCPUProfile(file))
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

// Profile writes the server's profiles of work to prefix.cpu and prefix.heap, whose base is prefix.before.
// This process's own goes to prefix.load.
func (s *Server) Profile(ctx context.Context, prefix string, work func() error) error {
	before, err := s.askProfiler(ctx, "/begin?"+url.Values{"file": {prefix + ".cpu"}}.Encode())
	if err != nil {
		return err
	}
	var load bytes.Buffer
	workErr := errors.Join(pprof.StartCPUProfile(&load), work())
	pprof.StopCPUProfile()
	heap, err := s.askProfiler(ctx, "/end")
	return errors.Join(workErr, err,
		os.WriteFile(prefix+".before", before, 0o644), os.WriteFile(prefix+".heap", heap, 0o644), os.WriteFile(prefix+".load", load.Bytes(), 0o644))
}

// LiveHeap has the server collect its garbage, and returns the bytes that are left.
func (s *Server) LiveHeap(ctx context.Context) (int64, error) {
	profile, err := s.askProfiler(ctx, "/debug/pprof"+heapAfterCollection)
	if err != nil {
		return 0, err
	}
	return heapAlloc(profile)
}

// heapAfterCollection is a text that ends with runtime.MemStats.
const heapAfterCollection = "/heap?gc=1&debug=1"

func heapAlloc(profile []byte) (size int64, err error) {
	_, rest, _ := bytes.Cut(profile, []byte("\n# HeapAlloc = "))
	if _, err := fmt.Fscan(bytes.NewReader(rest), &size); err != nil {
		return 0, fmt.Errorf("cannot find the size of the heap in its profile: %w", err)
	}
	return size, nil
}

func (s *Server) askProfiler(ctx context.Context, path string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://server"+path, nil)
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
