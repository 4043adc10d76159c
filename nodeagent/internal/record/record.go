// Package record keeps a node's versioned protobuf records, each in a file of its own.
package record

import (
	"errors"
	"fmt"
	"os"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

// Version is the version of the records that this release writes, and the newest that it reads.
const Version = 1

// Record is a message whose version field holds Version.
type Record interface {
	proto.Message
	GetVersion() uint32
}

// Save replaces the file at path whole, or not at all.
func Save(path string, record Record) error {
	if record.GetVersion() != Version {
		return fmt.Errorf("cannot write %s: a record of version %d could not be read back", path, record.GetVersion())
	}
	content, err := proto.Marshal(record)
	if err != nil {
		return err
	}
	return durable.WriteFile(path, content, 0o600)
}

// Load reads the file at path. If there is none, the error wraps fs.ErrNotExist.
func Load(path string, record Record) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err = proto.Unmarshal(content, record); err == nil && record.GetVersion() == 0 {
		err = errors.New("it has no version")
	}
	if err != nil {
		return fmt.Errorf("cannot read %s: it is corrupt (%w); move it away to go on without it", path, err)
	}
	if record.GetVersion() != Version {
		return fmt.Errorf("cannot read %s: it has version %d and this release reads %d; run the release that wrote it", path, record.GetVersion(), Version)
	}
	return nil
}
