package scrub_test

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/bulkhead-fleet/bulkhead/gateway/internal/scrub"
)

const key = `sk-Zq8/Lw+3"xT=v&Ke7 Rn2`

var secret = scrub.NewSecret(key)

func stars(text string) string { return strings.Repeat("*", len(text)) }

// pieces reads as text, at most size bytes at a time.
func pieces(text []byte, size int) io.Reader {
	var readers []io.Reader
	for piece := range slices.Chunk(text, size) {
		readers = append(readers, bytes.NewReader(piece))
	}
	return io.MultiReader(readers...)
}

func TestEachSpellingIsRemoved(t *testing.T) {
	for _, form := range []string{
		key,
		`sk-Zq8/Lw+3\"xT=v&Ke7 Rn2`,
		`sk-Zq8/Lw+3\"xT=v\u0026Ke7 Rn2`,
		`sk-Zq8\/Lw+3\"xT=v&Ke7 Rn2`,
		`sk-Zq8/Lw+3&#34;xT=v&amp;Ke7 Rn2`,
		`sk-Zq8%2FLw%2B3%22xT%3Dv%26Ke7+Rn2`,
		`sk-Zq8%2fLw%2b3%22xT%3dv%26Ke7%20Rn2`,
		`sk-Zq8/Lw%2B3%22xT%3Dv%26Ke7%20Rn2`,
		`736b2d5a71382f4c772b332278543d76264b653720526e32`,
	} {
		s := scrub.New(secret)
		if got := s.String("<" + form + form + ">"); got != "<"+stars(form+form)+">" || !s.Found() {
			t.Errorf("%s became %s", form, got)
		}
	}
	for _, encoding := range []*base64.Encoding{base64.StdEncoding, base64.RawURLEncoding} {
		for _, user := range []string{"", "a:", "ab:", "abc:"} {
			got := scrub.New(secret).String(encoding.EncodeToString([]byte(user + key + "!")))
			if strings.Count(got, "*") < len(key)*8/6-1 {
				t.Errorf("after %q, the base64 became %s", user, got)
			}
		}
	}
	if s, nearly := scrub.New(secret), key[:len(key)-1]+"3"; s.String(nearly) != nearly || s.Found() {
		t.Error("removed what is not the secret")
	}
}

func TestASecretIsFoundWhereverItIsAmongShortWords(t *testing.T) {
	const words = `{"a": "few", "short": ["words", 1, 22, 333]} `
	for _, value := range []string{"x", "token123", `two "words"`} {
		scrubber := scrub.New(scrub.NewSecret(value))
		for at := range len(words) + 1 {
			if got := scrubber.String(words[:at] + value + words[at:]); got != words[:at]+stars(value)+words[at:] {
				t.Errorf("got %q", got)
			}
		}
	}
}

func TestHeaderNamesAreSearchedToo(t *testing.T) {
	header := http.Header{"Other": {"a", "is tok-abc-DEF"}}
	header.Set("x-tok-abc-DEF", "1")
	scrub.New(scrub.NewSecret("tok-abc-DEF")).Header(header)
	if len(header) != 1 || !slices.Equal(header["Other"], []string{"a", "is ***********"}) {
		t.Errorf("got %v", header)
	}
}

type writes []string

func (w *writes) Write(p []byte) (int, error) {
	*w = append(*w, string(p))
	return len(p), nil
}

func TestWhatIsHeldBackSaysNothingOfTheSecret(t *testing.T) {
	for _, guess := range []string{key[:6], "sk-Zq9"} {
		var got writes
		src := io.MultiReader(strings.NewReader("line\n"+guess), strings.NewReader("\n"))
		if err := scrub.New(secret).Copy(&got, src, 0); err != nil || !slices.Equal(got, writes{"line\n", guess + "\n"}) {
			t.Errorf("wrote %q, %v", got, err)
		}
	}
}

func TestAQuietStreamGivesUpItsLastWord(t *testing.T) {
	src, origin := io.Pipe()
	guest, dst := io.Pipe()
	go func() { dst.CloseWithError(scrub.New(secret).Copy(dst, src, time.Millisecond)) }()
	for _, step := range [][2]string{{key[:3], key[:3]}, {key[3:], stars(key[3:])}} {
		if _, err := io.WriteString(origin, step[0]); err != nil {
			t.Fatal(err)
		}
		got := make([]byte, len(step[1]))
		if _, err := io.ReadFull(guest, got); string(got) != step[1] {
			t.Errorf("read %q, %v; want %q", got, err, step[1])
		}
	}
	_ = origin.Close()
}

func TestAStreamThatBreaksOffKeepsItsLastWord(t *testing.T) {
	var got bytes.Buffer
	src := io.MultiReader(strings.NewReader("line\n"+key[:len(key)-1]), iotest.ErrReader(io.ErrUnexpectedEOF))
	if err := scrub.New(secret).Copy(&got, src, 0); !errors.Is(err, io.ErrUnexpectedEOF) || got.String() != "line\n" {
		t.Errorf("wrote %q, %v", &got, err)
	}
}

func TestOpaqueMessagesAreNotPassedOn(t *testing.T) {
	s := scrub.New(secret)
	var got bytes.Buffer
	for name, err := range map[string]error{
		"a compressed envelope": s.CopyEnvelopes(&got, strings.NewReader("\x01\x00\x00\x00\x01x")),
		"a compressed frame":    s.CopyWebSocket(&got, strings.NewReader("\xc1\x01x")),
		"a masked frame":        s.CopyWebSocket(&got, strings.NewReader("\x81\x81maskx")),
	} {
		if !errors.Is(err, scrub.ErrOpaque) || got.Len() > 0 {
			t.Errorf("%s: wrote %q, %v", name, &got, err)
		}
	}
}

// frame always has the longest form of length.
func frame(first byte, payload []byte) []byte {
	return append(binary.BigEndian.AppendUint64([]byte{first, 127}, uint64(len(payload))), payload...)
}

// unframe returns the payloads of the data frames, and how many pings were among them.
func unframe(frames []byte) (data string, pings int) {
	for len(frames) > 0 {
		head, length := 2, int(frames[1])
		switch length {
		case 126:
			head, length = 4, int(binary.BigEndian.Uint16(frames[2:]))
		case 127:
			head, length = 10, int(binary.BigEndian.Uint64(frames[2:]))
		}
		if frames[0] == 0x89 {
			pings++
		} else {
			data += string(frames[head : head+length])
		}
		frames = frames[head+length:]
	}
	return data, pings
}

func FuzzHowAStreamIsCutMakesNoDifference(f *testing.F) {
	for size := range uint8(len(key)) {
		f.Add("data: ", "\n\n", size, size/2)
	}
	f.Add(key[:9], strings.Repeat("x", 70_000), uint8(255), uint8(255))
	f.Fuzz(func(t *testing.T, before, after string, readSize, fragmentSize uint8) {
		text := []byte(before + key + after + key)
		want := scrub.New(secret).String(string(text))
		if strings.Contains(want, key) {
			t.Fatalf("the secret is in %q", want)
		}
		copied := func(copyAll func(io.Writer, io.Reader) error, src []byte) []byte {
			var dst bytes.Buffer
			if err := copyAll(&dst, pieces(src, int(readSize)+1)); err != nil {
				t.Fatal(err)
			}
			return dst.Bytes()
		}
		s := scrub.New(secret)
		if got := copied(func(dst io.Writer, src io.Reader) error { return s.Copy(dst, src, 0) }, text); string(got) != want {
			t.Errorf("a body became %q, not %q", got, want)
		}

		envelope := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(text))), text...)
		if got := copied(s.CopyEnvelopes, envelope); string(got) != s.String(string(envelope)) {
			t.Errorf("an envelope became %q", got)
		}

		frames, sent := frame(0x01, nil), 0
		for fragment := range slices.Chunk(text, int(fragmentSize)+1) {
			frames, sent = append(append(frames, frame(0x00, fragment)...), frame(0x89, []byte("ping"))...), sent+1
		}
		if got, pings := unframe(copied(s.CopyWebSocket, append(frames, frame(0x80, nil)...))); got != want || pings != sent {
			t.Errorf("a message became %q, not %q, with %d pings of %d", got, want, pings, sent)
		}
	})
}

func FuzzAnyBytesAsFrames(f *testing.F) {
	f.Add([]byte("\x81\x18" + key))
	f.Add([]byte("\x00\x00\x00\x00\x18" + key))
	f.Add([]byte("\x82\x7f\xff\xff\xff\xff\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, input []byte) {
		var envelopes, frames bytes.Buffer
		s := scrub.New(secret)
		if err := s.CopyEnvelopes(&envelopes, bytes.NewReader(input)); strings.Contains(envelopes.String(), key) || (err == nil && envelopes.Len() != len(input)) {
			t.Errorf("as envelopes, wrote %q, %v", &envelopes, err)
		}
		if s.CopyWebSocket(&frames, bytes.NewReader(input)) == nil {
			if data, _ := unframe(frames.Bytes()); len(data) > len(input) {
				t.Errorf("as frames, wrote %q", &frames)
			}
		}
	})
}

func BenchmarkCopy(b *testing.B) {
	body := bytes.Repeat([]byte(`{"id": 41, "subject": "It fails to start", "tags": ["disk"]}`+"\n"), 1<<14)
	b.SetBytes(int64(len(body)))
	for b.Loop() {
		if err := scrub.New(secret).Copy(io.Discard, bytes.NewReader(body), 0); err != nil {
			b.Fatal(err)
		}
	}
}
