package spool_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/spool"
)

const (
	session = "s-1"
	// With these segment sizes, each write has a segment to itself or all share one.
	tiny, roomy = 1, 1 << 30
	patience    = time.Minute
)

type fixture struct {
	*spool.Store
	t   *testing.T
	dir string
}

func open(t *testing.T, dir string, segmentBytes int64) fixture {
	store, err := spool.Open(dir, spool.Limits{SegmentBytes: segmentBytes, FinishedLogs: 2, FinishedBytes: 1000, Patience: patience})
	must(t, err)
	return fixture{store, t, dir}
}

func (f fixture) append(session string, texts ...string) *spool.Writer {
	f.t.Helper()
	w, err := f.Append(session)
	must(f.t, err)
	f.t.Cleanup(func() { must(f.t, w.Close()) })
	f.write(w, texts...)
	return w
}

func (f fixture) write(w *spool.Writer, texts ...string) {
	f.t.Helper()
	for _, text := range texts {
		must(f.t, w.Write(f.t.Context(), spool.Chunk{Offset: w.Offset(), Data: []byte(text)}))
	}
}

// show writes a chunk as OFFSET:DATA, or OFFSET!DATA if it is from stderr.
func show(chunk spool.Chunk) string {
	if chunk.Stderr {
		return fmt.Sprintf("%d!%s", chunk.Offset, chunk.Data)
	}
	return fmt.Sprintf("%d:%s", chunk.Offset, chunk.Data)
}

func (f fixture) wantLog(offset uint64, want ...string) {
	f.t.Helper()
	var got []string
	must(f.t, f.Read(f.t.Context(), session, offset, false, func(chunk spool.Chunk) error {
		got = append(got, show(chunk))
		return nil
	}))
	equal(f.t, got, want)
}

// follow reads only as fast as the test takes from the channel, which closes when the log ends.
func (f fixture) follow() <-chan string {
	chunks := make(chan string)
	go func() {
		defer close(chunks)
		if err := f.Read(f.t.Context(), session, 0, true, func(chunk spool.Chunk) error { chunks <- show(chunk); return nil }); err != nil {
			f.t.Error(err)
		}
	}()
	synctest.Wait()
	return chunks
}

func (f fixture) names(elements ...string) (names []string) {
	entries, err := os.ReadDir(filepath.Join(f.dir, filepath.Join(elements...)))
	must(f.t, err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func rest(chunks <-chan string) (all []string) {
	for chunk := range chunks {
		all = append(all, chunk)
	}
	return all
}

func TestOffsetsGapsAndRepeats(t *testing.T) {
	f := open(t, t.TempDir(), roomy)
	w := f.append(session, "abc", "")
	for _, chunk := range []spool.Chunk{
		{Offset: 3, Stderr: true, Data: []byte("de")},
		{Offset: 0, Data: []byte("abc")},
		{Offset: 10, Data: []byte("kl")},
		{Offset: 11, Data: []byte("lm")},
	} {
		must(t, w.Write(t.Context(), chunk))
	}
	f.wantLog(0, "0:abc", "3!de", "10:kl", "12:m")
	f.wantLog(4, "4!e", "10:kl", "12:m")
	f.wantLog(7, "10:kl", "12:m")
	f.wantLog(13)
	f.wantLog(99)
}

func TestALargeChunkIsKeptWhole(t *testing.T) {
	f, want := open(t, t.TempDir(), roomy), strings.Repeat("0123456789", 250_000)
	f.append(session, want, "end")
	var got bytes.Buffer
	must(t, f.Read(t.Context(), session, 0, false, func(chunk spool.Chunk) error {
		equal(t, chunk.Offset, uint64(got.Len()))
		got.Write(chunk.Data)
		return nil
	}))
	equal(t, got.String() == want+"end", true)
}

func TestRotationKeepsTheLatestTwoSegments(t *testing.T) {
	f := open(t, t.TempDir(), tiny)
	must(t, f.append(session, strings.Split("abcdefghij", "")...).Close())
	equal(t, f.names(session), []string{"10.log", "9.log"})
	must(t, os.WriteFile(filepath.Join(f.dir, session, "11"), nil, 0o600)) // A stray file is no segment.
	f.wantLog(0, "8:i", "9:j")

	f = open(t, f.dir, tiny)
	f.append(session, "k")
	f.wantLog(0, "9:j", "10:k")
}

func TestTheStoredFormat(t *testing.T) {
	f := open(t, t.TempDir(), roomy)
	must(t, f.append(session).Write(t.Context(), spool.Chunk{Offset: 258, Stderr: true, Data: []byte("hi")}))
	path := filepath.Join(f.dir, session, "1.log")
	content, err := os.ReadFile(path)
	must(t, err)
	equal(t, string(content), "bulkhead-log 1\n\x00\x00\x00\x00\x00\x00\x01\x02\x00\x00\x00\x02\x02hi")

	must(t, os.WriteFile(path, []byte("bulkhead-log 2\n"), 0o600))
	if _, err := f.Append(session); err == nil || !strings.Contains(err.Error(), "not a log that this release reads") {
		t.Errorf("appending to a newer format: %v", err)
	}
}

func TestReopeningAfterATornWrite(t *testing.T) {
	f := open(t, t.TempDir(), roomy)
	f.append(session, "one", "two")
	path := filepath.Join(f.dir, session, "1.log")
	whole, err := os.ReadFile(path)
	must(t, err)
	firstEnd := bytes.Index(whole, []byte("one")) + 3
	reopen := func(content []byte, want ...string) {
		t.Helper()
		must(t, os.WriteFile(path, content, 0o600))
		f := open(t, f.dir, roomy)
		f.wantLog(0, want[:len(want)-1]...)
		f.append(session, "x")
		f.wantLog(0, want...)
	}
	for cut := range whole {
		if cut < firstEnd {
			reopen(whole[:cut], "0:x")
		} else {
			reopen(whole[:cut], "0:one", "3:x")
		}
	}
	// A power cut can keep a file's size and lose its content.
	reopen(append(whole[:firstEnd:firstEnd], make([]byte, 40)...), "0:one", "3:x")
	reopen(make([]byte, 40), "0:x")
}

func TestFollowingEndsWithTheLogOrItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := open(t, t.TempDir(), tiny)
		w := f.append(session)
		chunks := f.follow()
		for i, text := range []string{"a", "b", "c", "d"} {
			f.write(w, text)
			equal(t, <-chunks, fmt.Sprintf("%d:%s", i, text))
			synctest.Wait()
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		if err := f.Read(ctx, session, 0, true, func(spool.Chunk) error { return nil }); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("following an open log ended with %v", err)
		}
		f.write(w, "e")
		must(t, w.Finish())
		equal(t, rest(chunks), []string{"4:e"})
		equal(t, rest(f.follow()), []string{"3:d", "4:e"})
	})
}

func TestAReadThatDoesNotFollowStopsWhereTheLogEnded(t *testing.T) {
	f := open(t, t.TempDir(), roomy)
	w, read := f.append(session, "a", "b"), 0
	must(t, f.Read(t.Context(), session, 0, false, func(spool.Chunk) error {
		if read++; read < 100 {
			f.write(w, "more")
		}
		return nil
	}))
	equal(t, read, 2)
}

func TestASlowReaderHoldsUpTheWriterAndMissesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := open(t, t.TempDir(), tiny)
		w := f.append(session, "a")
		chunks := f.follow()
		go func() {
			f.write(w, "b", "c", "d", "e", "f", "g")
			must(t, w.Finish())
		}()
		for i, text := range "abcdefg" {
			<-time.After(patience / 2)
			equal(t, <-chunks, fmt.Sprintf("%d:%c", i, text))
		}
		equal(t, rest(chunks), nil)
	})
}

func TestAStuckReaderIsWaitedForOnceAndSeesAGap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := open(t, t.TempDir(), tiny)
		w := f.append(session, "a")
		chunks, began := f.follow(), time.Now()
		f.write(w, "b", "c", "d", "e", "f", "g")
		equal(t, time.Since(began), patience)
		must(t, w.Finish())
		equal(t, rest(chunks), []string{"0:a", "5:f", "6:g"})
	})
}

func TestPruneRemovesTheOldestFinishedLogs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := open(t, t.TempDir(), roomy)
		f.append("live", strings.Repeat("x", 5000))
		finish := func(w *spool.Writer) {
			<-time.After(time.Second)
			must(t, w.Finish())
			must(t, f.Prune())
		}
		first := f.append("a", "text")
		finish(f.append("b", "text"))
		finish(f.append("c", "text"))
		finish(first)
		equal(t, f.names(), []string{"a", "c", "live"})
		finish(f.append("d", strings.Repeat("x", 960)))
		equal(t, f.names(), []string{"d", "live"})
	})
}

func TestOnlyASessionsOwnLogCanBeNamed(t *testing.T) {
	f := open(t, filepath.Join(t.TempDir(), "logs"), roomy)
	for _, name := range []string{"absent", "", ".", "..", "../logs", "a/b", "/"} {
		if err := f.Read(t.Context(), name, 0, false, nil); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("reading %q: %v", name, err)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}
