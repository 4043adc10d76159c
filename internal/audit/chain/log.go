package chain

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sort"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

const (
	segmentSuffix = ".jsonl"
	// segmentSpan lets a quiet chain expire too, since only whole files do.
	segmentSpan = 24 * time.Hour
	// keptMarks covers what is sent on soon after it was written.
	keptMarks = 16
)

// Segment is one file of a chain, named after its first record.
type Segment struct {
	Path        string
	First, Last uint64
	Size        int64
	Written     time.Time
}

// Read returns the segment's bytes from an offset, without what was appended after it was listed.
func (s Segment) Read(offset int64) ([]byte, error) { return s.read(new([]byte), offset) }

func (s Segment) read(buffer *[]byte, offset int64) ([]byte, error) {
	file, err := os.Open(s.Path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	size := int(max(s.Size-offset, 0))
	*buffer = slices.Grow((*buffer)[:0], size)
	content := (*buffer)[:size]
	n, err := file.ReadAt(content, offset)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return content[:n], err
}

// Log is what one directory holds of one chain. It keeps no file open, and is not safe for concurrent use.
type Log struct {
	dir          string
	segmentBytes int64
	segments     []Segment
	head         Head
	// marks say where the latest appends to the last segment began.
	marks []mark
}

type mark struct {
	sequence uint64
	offset   int64
}

// OpenLog cuts off a last line that a crash has torn. Any other damage is evidence, and stays.
// The directory is made by the first Append.
func OpenLog(dir string, segmentBytes int64) (*Log, error) {
	l := &Log{dir: dir, segmentBytes: segmentBytes}
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		first, err := strconv.ParseUint(strings.TrimSuffix(entry.Name(), segmentSuffix), 10, 63)
		if err != nil || first == 0 || entry.Name() != segmentName(first) {
			continue
		}
		info, err := entry.Info()
		if err != nil {
			return nil, err
		}
		if len(l.segments) > 0 {
			l.last().Last = first - 1
		}
		l.segments = append(l.segments, Segment{filepath.Join(dir, entry.Name()), first, first, info.Size(), info.ModTime()})
	}
	return l, l.findHead()
}

func segmentName(first uint64) string { return fmt.Sprintf("%020d%s", first, segmentSuffix) }

func (l *Log) last() *Segment { return &l.segments[len(l.segments)-1] }

func (l *Log) findHead() error {
	for len(l.segments) > 0 {
		last := l.last()
		content, err := last.Read(0)
		if err != nil {
			return err
		}
		content = content[:bytes.LastIndexByte(content, '\n')+1]
		if len(content) == 0 {
			if err := os.Remove(last.Path); err != nil {
				return err
			}
			l.segments = l.segments[:len(l.segments)-1]
			continue
		}
		l.head = Head{Sequence: last.First} // Nothing can follow a segment that is all damage.
		for line := range bytes.Lines(content) {
			if record, err := Parse(line); err == nil && record.Sequence >= l.head.Sequence {
				l.head = record.Head
			}
		}
		torn := last.Size > int64(len(content))
		if last.Last, last.Size = l.head.Sequence, int64(len(content)); torn {
			return os.Truncate(last.Path, last.Size)
		}
		break
	}
	return nil
}

// Head is zero if the log holds nothing.
func (l *Log) Head() Head { return l.head }

// Segments returns them oldest first.
func (l *Log) Segments() []Segment { return slices.Clone(l.segments) }

// Size is that of all the segments.
func (l *Log) Size() (size int64) {
	for _, segment := range l.segments {
		size += segment.Size
	}
	return size
}

// Append stores the records from first to head durably, or none of them. The caller has checked that they belong here.
func (l *Log) Append(lines []byte, first uint64, head Head) error {
	now := time.Now()
	segment := Segment{Path: filepath.Join(l.dir, segmentName(first)), First: first}
	goesOn := len(l.segments) > 0 && l.last().Size < l.segmentBytes && l.last().Written.Truncate(segmentSpan).Equal(now.Truncate(segmentSpan))
	if goesOn {
		segment = *l.last()
		if err := extend(segment, lines); err != nil {
			return err
		}
	} else {
		if err := l.begin(segment, lines); err != nil {
			return err
		}
		l.segments, l.marks = append(l.segments, segment), nil
	}
	l.marks = append(l.marks[max(len(l.marks)-keptMarks, 0):], mark{first, segment.Size})
	segment.Last, segment.Size, segment.Written = head.Sequence, segment.Size+int64(len(lines)), now
	*l.last(), l.head = segment, head
	return nil
}

func (l *Log) begin(segment Segment, lines []byte) error {
	if len(l.segments) == 0 {
		if err := os.MkdirAll(l.dir, 0o700); err != nil {
			return err
		}
		if err := durable.SyncParent(l.dir); err != nil {
			return err
		}
	}
	return durable.WriteFile(segment.Path, lines, 0o600)
}

func extend(segment Segment, lines []byte) error {
	file, err := os.OpenFile(segment.Path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err = file.Write(lines); err == nil {
		err = file.Sync()
	}
	if err != nil {
		return errors.Join(err, file.Truncate(segment.Size))
	}
	return nil
}

// After returns the lines of one segment that come after a record: about limit bytes at most, and none
// if the log ends there. They begin later if the log does.
func (l *Log) After(sequence uint64, limit int) ([]byte, error) {
	return l.AfterInto(new([]byte), sequence, limit)
}

// AfterInto is After with a buffer, which it overwrites, and grows if need be.
func (l *Log) AfterInto(buffer *[]byte, sequence uint64, limit int) ([]byte, error) {
	at := sort.Search(len(l.segments), func(i int) bool { return l.segments[i].Last > sequence })
	if at == len(l.segments) {
		return nil, nil
	}
	var offset int64
	for _, mark := range l.marks {
		if mark.sequence <= sequence+1 {
			offset = mark.offset
		}
	}
	content, err := l.segments[at].read(buffer, offset)
	for line := range bytes.Lines(content) {
		if SequenceOf(line) > sequence {
			if _, err := Parse(line); err == nil {
				break
			}
		}
		content = content[len(line):]
	}
	if len(content) > limit {
		content = content[:limit+bytes.IndexByte(content[limit:], '\n')+1]
	}
	if len(content) == 0 && err == nil {
		err = fmt.Errorf("%s lacks the record after %d", l.segments[at].Path, sequence)
	}
	return content, err
}

// Holds reports whether the log has exactly this record.
func (l *Log) Holds(head Head) bool {
	if head.Sequence == l.head.Sequence {
		return head == l.head
	}
	line, _ := l.After(head.Sequence-1, 0) // What cannot be read is not held.
	record, err := Parse(line)
	return err == nil && record.Head == head
}

// Trim deletes the segments that hold nothing after a record. With the last goes the directory.
func (l *Log) Trim(sequence uint64) error {
	for len(l.segments) > 0 && l.segments[0].Last <= sequence {
		if err := durable.Remove(l.segments[0].Path); err != nil {
			return err
		}
		if l.segments = l.segments[1:]; len(l.segments) == 0 {
			l.head, l.marks = Head{}, nil
			return os.RemoveAll(l.dir)
		}
	}
	return nil
}
