package proxy

import (
	"errors"
	"io"
	"net/http"
	"testing"
)

func TestABodyOutlivesEveryAttemptThatHasNotReadIt(t *testing.T) {
	body, guest := io.Pipe()
	go func() { _, _ = guest.Write([]byte("body")) }()
	var request http.Request
	attachBody(&request, body, -1)

	_ = request.Body.Close()
	second, _ := request.GetBody()
	third, err := request.GetBody()
	if err != nil {
		t.Fatal(err)
	}
	buffer := make([]byte, 8)
	for _, withdrawn := range []io.Reader{request.Body, second} {
		if n, err := withdrawn.Read(buffer); err == nil {
			t.Fatalf("an earlier attempt read %q", buffer[:n])
		}
	}
	if n, err := third.Read(buffer); string(buffer[:n]) != "body" {
		t.Errorf("the last attempt read %q, %v", buffer[:n], err)
	}
	if _, err := request.GetBody(); !errors.Is(err, errBodyBegun) {
		t.Errorf("a body that had been read was offered again: %v", err)
	}
	_ = third.Close()
	if _, err := guest.Write([]byte("more")); err == nil {
		t.Error("the attempt that read the body did not close it")
	}
}
