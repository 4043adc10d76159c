package rpc

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

const (
	maxSpecBytes    = 256 << 10
	maxCommandBytes = 64 << 10
	maxFiles        = 64
	// maxPairs bounds a session's labels, and its params.
	maxPairs     = 32
	maxTextBytes = 256
	// maxTimeout is beyond any pool's ttl, and keeps sums of durations from overflowing.
	maxTimeout = 366 * 24 * time.Hour
)

var pairKey = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9._/-]{0,62}$`)

func checkSpec(spec *pb.SessionSpec) error {
	if size := proto.Size(spec); size > maxSpecBytes {
		return fmt.Errorf("it is %d bytes and the limit is %d; copy large files in with `bulkhead session cp`", size, maxSpecBytes)
	}
	if spec.GetNomad() != nil {
		return errors.New("only the servers say that a session is a Nomad task's; leave out nomad")
	}
	if terminal := spec.GetTerminal(); max(terminal.GetRows(), terminal.GetColumns()) > math.MaxUint16 {
		return fmt.Errorf("a terminal has at most %d rows and columns", math.MaxUint16)
	}
	if parent := spec.GetTraceparent(); parent != "" && audit.TraceID(parent) == "" {
		return errors.New("its traceparent is not one; write it as 00-TRACE-SPAN-FLAGS, with 32, 16 and 2 lower-case hex digits")
	}
	return errors.Join(
		checkCommand(spec.GetEntrypoint(), spec.GetCommand()),
		fleet.ValidateEnv(spec.GetEnv()),
		checkFiles(spec.GetFiles()),
		checkTimeout(spec.GetTimeout()),
		checkText("group", spec.GetGroup()),
		checkText("user", spec.GetUser()),
		checkPairs("label", spec.GetLabels()),
		checkPairs("param", spec.GetParams()),
	)
}

// checkTimeout refuses zero, which would end even a session that is held.
func checkTimeout(timeout *durationpb.Duration) error {
	if length := timeout.AsDuration(); timeout != nil && (!timeout.IsValid() || length < time.Second || length > maxTimeout) {
		return errors.New("a timeout must be at least 1s, and at most the pool's ttl")
	}
	return nil
}

func checkCommand(parts ...[]string) error {
	size, hasNUL := -len(" "), false
	for _, words := range parts {
		for _, word := range words {
			size, hasNUL = size+len(" ")+len(word), hasNUL || strings.ContainsRune(word, 0)
		}
	}
	if size > maxCommandBytes {
		return fmt.Errorf("the command is longer than %d bytes; pass a script as a file", maxCommandBytes)
	}
	if hasNUL {
		return errors.New("the command holds a NUL byte, which no program can be given")
	}
	return nil
}

func checkFiles(files []*pb.File) error {
	if len(files) > maxFiles {
		return fmt.Errorf("it has %d files and the limit is %d; pass an archive", len(files), maxFiles)
	}
	seen := map[string]bool{}
	for _, file := range files {
		name := file.GetPath()
		switch {
		case !path.IsAbs(name) || path.Clean(name) != name || name == "/" || strings.ContainsRune(name, 0):
			return fmt.Errorf("file path %q must be absolute and plain, like /work/input.txt", name)
		case seen[name]:
			return fmt.Errorf("file %s is given twice", name)
		case file.GetMode() > 0o777:
			return fmt.Errorf("file %s has mode %#o; give permission bits only, at most 0777 (511 in JSON)", name, file.GetMode())
		}
		seen[name] = true
	}
	return nil
}

func checkText(field, text string) error {
	if len(text) > maxTextBytes || strings.ContainsFunc(text, unicode.IsControl) {
		return fmt.Errorf("%s must be one line of at most %d bytes", field, maxTextBytes)
	}
	return nil
}

func checkPairs(field string, pairs map[string]string) error {
	if len(pairs) == 0 {
		return nil
	}
	if len(pairs) > maxPairs {
		return fmt.Errorf("it has %d %ss and the limit is %d", len(pairs), field, maxPairs)
	}
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		if !pairKey.MatchString(key) {
			return fmt.Errorf("%s name %.64q must be up to 63 letters, digits and ._/-", field, key)
		}
		if err := checkText(field+" "+key, pairs[key]); err != nil {
			return err
		}
	}
	return nil
}
