// Package backup is the format of a backup file: a line that names it, a versioned header, a snapshot
// of the state, and the SHA-256 of all that.
package backup

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"time"

	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	firstLine = "bulkhead backup\n"
	version   = 1
)

// Write writes a backup of a snapshot.
func Write(w io.Writer, snapshot *state.Snapshot, taken time.Time) error {
	checksum := sha256.New()
	summed := io.MultiWriter(w, checksum)
	if _, err := io.WriteString(summed, firstLine); err != nil {
		return err
	}
	if _, err := protodelim.MarshalTo(summed, &wire.BackupHeader{Version: version, TakenUnixNano: taken.UnixNano()}); err != nil {
		return err
	}
	if err := snapshot.Encode(summed); err != nil {
		return err
	}
	_, err := w.Write(checksum.Sum(nil))
	return err
}

// Read returns the state in a backup, and when it was taken. It interprets nothing before the checksum has matched.
func Read(file io.ReaderAt, size int64) (*state.Store, time.Time, error) {
	if err := verify(file, size); err != nil {
		return nil, time.Time{}, err
	}
	body := bufio.NewReader(io.NewSectionReader(file, int64(len(firstLine)), size-int64(len(firstLine))-sha256.Size))
	header := &wire.BackupHeader{}
	if err := protodelim.UnmarshalFrom(body, header); err != nil {
		return nil, time.Time{}, fmt.Errorf("its header is damaged: %w", err)
	}
	if header.GetVersion() != version {
		return nil, time.Time{}, fmt.Errorf("it has version %d and this release reads %d; %w", header.GetVersion(), version, state.ErrOtherRelease)
	}
	store := state.NewStore()
	if err := store.Restore(body); err != nil {
		return nil, time.Time{}, err
	}
	return store, time.Unix(0, header.GetTakenUnixNano()), nil
}

func verify(file io.ReaderAt, size int64) error {
	start, err := io.ReadAll(io.NewSectionReader(file, 0, int64(len(firstLine))))
	if err != nil {
		return err
	}
	if string(start) != firstLine {
		return errors.New("it is not a backup; `bulkhead server backup` makes one")
	}
	whole, checksum := io.NewSectionReader(file, 0, size), sha256.New()
	if _, err := io.CopyN(checksum, whole, size-sha256.Size); err != nil {
		return err
	}
	trailer, err := io.ReadAll(whole)
	if err == nil && !bytes.Equal(trailer, checksum.Sum(nil)) {
		return errors.New("it does not match its checksum, so it is cut short or damaged; use another copy")
	}
	return err
}
