package service

import (
	"bytes"
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"golang.org/x/sync/errgroup"
	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
)

func TestLargeOutputArrivesWhole(t *testing.T) {
	g := startGuest(t)
	g.expect(g.start(sh("seq 1000000 >&2 & seq 1500000; wait")), outcome{Stdout: seq(1500000), Stderr: seq(1000000)})
}

func TestAttachSkipsToAnOffsetNotYetWritten(t *testing.T) {
	g, want := startGuest(t), seq(500000)
	got, err := g.collect(g.start(sh("seq 500000")), uint64(len(want)-10))
	if err != nil || got.Stdout != want[len(want)-10:] {
		t.Fatalf("got %q, %v", got.Stdout, err)
	}
}

func TestReattachingAfterAKilledClientLosesNothing(t *testing.T) {
	g := startGuest(t)
	id := g.start(sh("seq 600000"))
	var got []byte
	for deaths := 0; ; deaths++ {
		victim, dieAt := connect(t, g.addr), len(got)+300_000
		_, err := victim.Attach(t.Context(), id, uint64(len(got)), func(o guestclient.Output) error {
			if o.Offset != uint64(len(got)) {
				t.Fatalf("output jumps from %d to %d", len(got), o.Offset)
			}
			if len(got) < dieAt {
				got = append(got, o.Data...)
				return nil
			}
			for range 50 { // Round trips, during which the guest fills the window.
				must(t, victim.Ping(t.Context()))
			}
			return errors.Join(victim.Close(), errEnough)
		})
		if errors.Is(err, errEnough) {
			continue
		}
		if err != nil || deaths < 10 || string(got) != seq(600000) {
			t.Fatalf("got %d bytes after %d deaths: %v", len(got), deaths, err)
		}
		return
	}
}

// silentConn stops reading once silenced, without closing, like the connection of a dead host.
type silentConn struct {
	net.Conn
	silenced, released <-chan struct{}
}

func (c silentConn) Read(p []byte) (int, error) {
	select {
	case <-c.silenced:
		<-c.released
	default:
	}
	return c.Conn.Read(p)
}

func TestSilentAttacherBlocksNobodyAndSeesAGap(t *testing.T) {
	g, want := startGuest(t), "ready\n"+seq(600000)
	id := g.start(withStdin(sh("echo ready; read x; seq 600000")))

	silenced, released := make(chan struct{}), make(chan struct{})
	silence, release := sync.OnceFunc(func() { close(silenced) }), sync.OnceFunc(func() { close(released) })
	defer release()
	slow := connectBy(t, g.addr, func(conn net.Conn) net.Conn { return silentConn{conn, silenced, released} })
	var attacher errgroup.Group
	var seen, end uint64
	attacher.Go(func() error {
		_, err := slow.Attach(t.Context(), id, 0, func(o guestclient.Output) error {
			silence()
			if string(o.Data) != want[o.Offset:o.End()] {
				return errors.New("output is not where its offset says")
			}
			seen, end = seen+uint64(len(o.Data)), o.End()
			return nil
		})
		return err
	})

	<-silenced
	must(t, g.WriteStdin(t.Context(), id, 0, nil, true))
	g.expect(id, outcome{Stdout: want})
	release()
	must(t, attacher.Wait())
	if end != uint64(len(want)) || seen >= end {
		t.Fatalf("the slow attacher saw %d bytes up to offset %d of %d", seen, end, len(want))
	}
}

func TestWriterBlocksUntilOutputIsDelivered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o, written := newOutput(), 0
		go func() {
			for o.awaitRoom() {
				o.append(false, make([]byte, 1024))
				written += 1024
			}
		}()
		defer o.markExited()
		for _, delivered := range []int{0, 4096, 10 << 20} {
			_, _, err := o.next(t.Context(), uint64(delivered))
			must(t, err)
			synctest.Wait()
			if written != delivered+maxUndeliveredBytes {
				t.Fatalf("%d bytes were written with %d delivered", written, delivered)
			}
		}
		if held := o.usage().bytes; held < historyBytes+maxUndeliveredBytes || held > historyBytes+maxUndeliveredBytes+pageBytes {
			t.Fatalf("%d bytes are held", held)
		}
	})
}

func TestOutputKeepsTheOrderAndStreamOfEveryByte(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		o := newOutput()
		var want []byte // Odd bytes are stderr.
		for i, size := range rapid.SliceOfN(rapid.IntRange(0, 2*pageBytes), 0, 10).Draw(t, "sizes") {
			value := byte(2*i + rapid.IntRange(0, 1).Draw(t, "stream"))
			data := bytes.Repeat([]byte{value}, size)
			o.append(value%2 == 1, data)
			want = append(want, data...)
		}
		o.finish(0)
		for offset := rapid.Uint64Range(0, uint64(len(want))).Draw(t, "offset"); offset < uint64(len(want)); {
			got, _, _ := o.next(context.Background(), offset)
			mislabelled := slices.ContainsFunc(got.Data, func(b byte) bool { return (b%2 == 1) != got.Stderr })
			if got.Offset != offset || len(got.Data) == 0 || mislabelled || !bytes.Equal(got.Data, want[offset:got.End()]) {
				t.Fatalf("wrong output at %d", offset)
			}
			offset = got.End()
		}
	})
}
