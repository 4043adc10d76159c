package auditserver

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/semaphore"
)

func TestANodeCannotShipManyPiecesAtOnceNorTinyOnesForFree(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := (&leader{allowances: map[string]*allowance{}}).allowanceOf("node/n1")
		var open []func()
		for range maxOpenPieces + 3 {
			if done, err := a.admit(t.Context(), 1); err == nil {
				open = append(open, done)
			}
		}
		if len(open) != maxOpenPieces {
			t.Errorf("%d pieces are open", len(open))
		}
		for _, done := range open {
			done()
		}

		second, cancel := context.WithTimeout(t.Context(), time.Second) // Of the test's own clock.
		defer cancel()
		shipped := len(open)
		for done, err := a.admit(second, 1); err == nil; done, err = a.admit(second, 1) {
			done()
			shipped++
		}
		if want := (nodeBurstBytes + nodeBytesPerSecond) / minPieceCost; shipped < want-1 || shipped > want {
			t.Errorf("%d pieces were shipped in the first second, want %d", shipped, want)
		}
	})
}

func TestATenantsSearchesWaitOnlyForEachOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &leader{searches: semaphore.NewWeighted(maxSearches), searchers: map[string]*semaphore.Weighted{}}
		running := make(chan string, 16)
		for _, tenant := range []string{"busy", "busy", "busy", "other", "third"} {
			go func() {
				if _, err := l.awaitSearch(t.Context(), tenant); err == nil {
					running <- tenant
				}
			}()
			synctest.Wait()
		}
		if len(running) != 2 || <-running != "busy" || <-running != "other" {
			t.Error("the searches that run are not one of busy's and other's")
		}
	})
}
