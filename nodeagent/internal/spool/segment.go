package spool

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const (
	magic       = "bulkhead-log 1\n"
	headerBytes = 13
	// maxChunkBytes keeps a corrupt length from becoming an allocation.
	maxChunkBytes = 1 << 20
)

func segmentPath(dir string, number int) string {
	return filepath.Join(dir, strconv.Itoa(number)+".log")
}

func listSegments(dir string) ([]int, error) {
	entries, err := os.ReadDir(dir)
	var numbers []int
	for _, entry := range entries {
		if number, err := strconv.Atoi(strings.TrimSuffix(entry.Name(), ".log")); err == nil && entry.Name() == segmentPath("", number) {
			numbers = append(numbers, number)
		}
	}
	slices.Sort(numbers)
	return numbers, err
}

// segment is an open file, and the position after the last whole record read or written.
type segment struct {
	*os.File
	number   int
	position int64
}

func openSegment(dir string, number, flags int) (*segment, error) {
	file, err := os.OpenFile(segmentPath(dir, number), flags, 0o600)
	if err != nil {
		return nil, err
	}
	return &segment{File: file, number: number}, nil
}

// scan emits records until the file ends, perhaps in the middle of one that is still being written.
func (s *segment) scan(emit func(Chunk) error) error {
	for {
		chunk, err := s.next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = emit(chunk)
		}
		if err != nil {
			return err
		}
	}
}

func (s *segment) next() (Chunk, error) {
	if s.position == 0 {
		start := make([]byte, len(magic))
		if _, err := s.ReadAt(start, 0); err != nil {
			return Chunk{}, err
		}
		if slices.Max(start) == 0 {
			return Chunk{}, io.EOF // A power cut kept the file's size but not its content.
		}
		if string(start) != magic {
			return Chunk{}, fmt.Errorf("%s is not a log that this release reads", s.Name())
		}
		s.position = int64(len(magic))
	}
	var header [headerBytes]byte
	if _, err := s.ReadAt(header[:], s.position); err != nil {
		return Chunk{}, err
	}
	length := binary.BigEndian.Uint32(header[8:])
	if length == 0 || length > maxChunkBytes {
		return Chunk{}, io.EOF // What a power cut leaves at the end.
	}
	chunk := Chunk{Offset: binary.BigEndian.Uint64(header[:]), Stderr: header[12] == 2, Data: make([]byte, length)}
	if _, err := s.ReadAt(chunk.Data, s.position+headerBytes); err != nil {
		return Chunk{}, err
	}
	s.position += headerBytes + int64(length)
	return chunk, nil
}

// append writes a whole record or none.
func (s *segment) append(chunk Chunk) error {
	var record []byte
	if s.position == 0 {
		record = []byte(magic)
	}
	stream := byte(1)
	if chunk.Stderr {
		stream = 2
	}
	record = binary.BigEndian.AppendUint64(record, chunk.Offset)
	record = binary.BigEndian.AppendUint32(record, uint32(len(chunk.Data)))
	record = append(append(record, stream), chunk.Data...)
	if _, err := s.WriteAt(record, s.position); err != nil {
		return errors.Join(err, s.Truncate(s.position))
	}
	s.position += int64(len(record))
	return nil
}
