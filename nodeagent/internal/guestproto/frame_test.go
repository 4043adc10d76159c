package guestproto

import (
	"bytes"
	"testing"
	"time"
)

// Running guests speak these bytes, so a change here needs a new version.
func TestVersion1OnTheWire(t *testing.T) {
	size := Size{Rows: 24, Columns: 80}
	request, err := Request{
		Version: 1, Op: OpStart, Time: time.Unix(0, 0).UTC(),
		Binding: Binding{Hostname: "h", Env: []string{"A=1"}, User: "u", Workdir: "/w", Files: []File{{Path: "/f", Content: []byte("c"), Mode: 1}}},
		Process: Process{ID: "p", Argv: []string{"sh"}, Env: []string{"B=2"}, User: "v", Workdir: "/x", Stdin: true, Terminal: &size},
		ID:      "i", Offset: 1, Close: true, Signal: 2, Size: size, Path: "/p", Port: 3,
	}.Frame()
	const want = `{"version":1,"op":"start","time":"1970-01-01T00:00:00Z",` +
		`"binding":{"hostname":"h","env":["A=1"],"user":"u","workdir":"/w","files":[{"path":"/f","content":"Yw==","mode":1}]},` +
		`"process":{"id":"p","argv":["sh"],"env":["B=2"],"user":"v","workdir":"/x","stdin":true,"terminal":{"rows":24,"columns":80}},` +
		`"id":"i","offset":1,"close":true,"signal":2,"size":{"rows":24,"columns":80},"path":"/p","port":3}`
	if err != nil || request.Kind != 1 || string(request.Payload) != want {
		t.Errorf("request of kind %d: %s: %v", request.Kind, request.Payload, err)
	}

	for want, frame := range map[string]Frame{
		"\x02\x00\x00\x00\x0f" + `{"exit_code":0}`:                          Result{ExitCode: new(uint8)}.Frame(),
		"\x02\x00\x00\x00\x28" + `{"error":{"code":"limit","message":"m"}}`: Result{Error: &Error{CodeLimit, "m"}}.Frame(),
		"\x03\x00\x00\x00\x01d":                                             {Kind: KindData, Payload: []byte("d")},
		"\x04\x00\x00\x00\x0a\x00\x00\x00\x00\x00\x00\x01\x02\x01o":         Output{Offset: 258, Stderr: true, Data: []byte("o")}.Frame(),
		"\x05\x00\x00\x00\x00":                                              {Kind: KindEOF},
		"\x06\x00\x00\x00\x00":                                              {Kind: KindReady},
	} {
		if got := frame.Encode(); string(got) != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestLongestRefusalFitsAResult(t *testing.T) {
	// JSON spends six bytes on each of these.
	sent := Result{Error: &Error{CodeInvalid, string(bytes.Repeat([]byte("<"), 1<<20))}}.Frame()
	if _, err := ReadFrame(bytes.NewReader(sent.Encode()), FromGuest); err != nil {
		t.Fatal(err)
	}
}
