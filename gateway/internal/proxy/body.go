package proxy

import (
	"errors"
	"io"
	"net/http"
	"sync"
)

var errBodyBegun = errors.New("the connection was lost, and part of the body had been sent")

// attachBody lets the transport try another connection for as long as it has read none of body. It closes
// a request's body even if the connection that it picked turns out to be full or going away.
func attachBody(request *http.Request, body io.ReadCloser, length int64) {
	last := &attempt{body: body}
	request.Body, request.ContentLength = last, length
	request.GetBody = func() (io.ReadCloser, error) {
		if !last.withdraw() {
			return nil, errBodyBegun
		}
		last = &attempt{body: body}
		return last, nil
	}
}

// An attempt owns the body from its first read, unless it was withdrawn before that.
type attempt struct {
	body    io.ReadCloser
	settled sync.Once
	owns    bool
}

func (a *attempt) Read(p []byte) (int, error) {
	if a.settled.Do(func() { a.owns = true }); !a.owns {
		return 0, http.ErrBodyReadAfterClose
	}
	return a.body.Read(p)
}

// withdraw reports whether the attempt has left the body untouched, as it then always will.
func (a *attempt) withdraw() bool {
	a.settled.Do(func() {})
	return !a.owns
}

func (a *attempt) Close() error {
	if a.withdraw() {
		return nil
	}
	return a.body.Close()
}
