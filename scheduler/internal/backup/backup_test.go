package backup

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

var taken = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

func write(t *testing.T, store *state.Store) []byte {
	t.Helper()
	var file bytes.Buffer
	if err := Write(&file, store.Snapshot(), taken); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

func smallBackup(t *testing.T) []byte {
	t.Helper()
	store, bootstrap := state.NewStore(), &wire.Bootstrap{Cluster: &wire.Cluster{TrustDomain: "fleet.test", Epoch: 1}, Operator: &wire.Token{Hash: []byte("operator")}}
	results, err := store.Apply(7, &wire.Batch{Version: state.LogVersion, Commands: []*wire.Command{{Kind: &wire.Command_Bootstrap{Bootstrap: bootstrap}}}})
	if err != nil || results[0].Err != nil {
		t.Fatal(err, results)
	}
	return write(t, store)
}

func read(file []byte) (*state.Store, time.Time, error) {
	return Read(bytes.NewReader(file), int64(len(file)))
}

func TestBackupReadsBackAsItWasWritten(t *testing.T) {
	file := smallBackup(t)
	store, at, err := read(file)
	if err != nil || !at.Equal(taken) {
		t.Fatalf("got %v and %v, want it taken at %v", at, err, taken)
	}
	if !bytes.Equal(write(t, store), file) {
		t.Error("the state that was read differs")
	}
}

func TestDamageAtAnyByteIsRefused(t *testing.T) {
	whole := smallBackup(t)
	refuse := func(damage string, at int, file []byte) {
		if _, _, err := read(file); err == nil || errors.Is(err, state.ErrOtherRelease) {
			t.Errorf("a backup %s at byte %d gave %v", damage, at, err)
		}
	}
	for at := range whole {
		flipped := slices.Clone(whole)
		flipped[at] ^= 1 << (at % 8)
		refuse("cut", at, whole[:at])
		refuse("flipped", at, flipped)
	}
	refuse("extended", len(whole), append(whole, 0))
}

func TestBackupOfANewerReleaseIsRefused(t *testing.T) {
	file := smallBackup(t)
	file = file[:len(file)-sha256.Size]
	file[len(firstLine)+2]++ // After the header's length and the version's tag.
	checksum := sha256.Sum256(file)
	if _, _, err := read(append(file, checksum[:]...)); !errors.Is(err, state.ErrOtherRelease) {
		t.Errorf("got %v", err)
	}
}
