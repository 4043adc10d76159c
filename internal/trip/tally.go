package trip

import (
	"hash/maphash"
	"slices"
	"strings"
	"time"
)

const (
	// slots is how finely a tally divides its window. An amount is forgotten up to one slot early.
	slots = 32
	// maxKeys bounds what a tally remembers having seen. Beyond it, old keys count as new.
	maxKeys = 512
)

// seed is unknown to guests, so they cannot make two keys look alike.
var seed = maphash.MakeSeed()

// A tally adds up amounts over a sliding window. The zero value is empty.
type tally struct {
	slots []slot // oldest first
	total uint64
	seen  map[uint64]bool
}

type slot struct {
	began  time.Time
	amount uint64
}

// add returns the total within the window. An amount that has a key counts only the first time, until
// a whole window has passed with nothing counted.
func (t *tally) add(now time.Time, window time.Duration, key string, amount uint64) uint64 {
	for len(t.slots) > 0 && now.Sub(t.slots[0].began) >= window {
		t.total -= t.slots[0].amount
		t.slots = slices.Delete(t.slots, 0, 1)
	}
	if len(t.slots) == 0 {
		t.seen = nil
	}
	if key != "" && !t.isNew(key) {
		return t.total
	}
	if len(t.slots) == 0 || now.Sub(t.slots[len(t.slots)-1].began) >= window/slots {
		t.slots = append(t.slots, slot{began: now})
	}
	t.slots[len(t.slots)-1].amount += amount
	t.total += amount
	return t.total
}

func (t *tally) isNew(key string) bool {
	hash := maphash.String(seed, key)
	if t.seen[hash] {
		return false
	}
	if t.seen == nil || len(t.seen) == maxKeys {
		t.seen = map[uint64]bool{}
	}
	t.seen[hash] = true
	return true
}

// splitName parts a DNS name into what could carry data and the domain that would get it, which is
// the last two labels. The first label is always data, so that no short name is free.
func splitName(name string) (data, domain string) {
	labels := strings.Split(name, ".")
	cut := max(1, len(labels)-2)
	return strings.Join(labels[:cut], ""), strings.Join(labels[cut:], ".")
}
