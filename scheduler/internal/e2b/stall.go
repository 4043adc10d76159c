package e2b

import (
	"io"
	"net/http"
	"time"
)

// maxStall is how long one read or write waits for a client. A command may be silent for any time.
const maxStall = 10 * time.Minute

// withoutStalls drops a client that has stopped sending its request, or reading the answer.
func withoutStalls(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		stream, watched := http.NewResponseController(w), *r
		watched.Body = timedBody{r.Body, stream}
		next.ServeHTTP(timedWriter{w, stream}, &watched)
	})
}

// timed sets a deadline until done is called. Setting one fails only if the stream is gone already.
func timed(setDeadline func(time.Time) error) (done func()) {
	_ = setDeadline(time.Now().Add(maxStall))
	return func() { _ = setDeadline(time.Time{}) }
}

type timedBody struct {
	io.ReadCloser
	stream *http.ResponseController
}

func (b timedBody) Read(p []byte) (int, error) {
	defer timed(b.stream.SetReadDeadline)()
	return b.ReadCloser.Read(p)
}

type timedWriter struct {
	http.ResponseWriter
	stream *http.ResponseController
}

func (w timedWriter) Write(p []byte) (int, error) {
	defer timed(w.stream.SetWriteDeadline)()
	return w.ResponseWriter.Write(p)
}

func (w timedWriter) Flush() {
	defer timed(w.stream.SetWriteDeadline)()
	_ = w.stream.Flush() // The next write fails too.
}
