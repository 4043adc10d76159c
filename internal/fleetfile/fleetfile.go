// Package fleetfile reads fleet files, in YAML or JSON, as people and their editors save them.
//
// It only turns text into a Fleet message, guided by the message's descriptor, and remembers the
// line of each value. The rules for those values are in package fleet, whose problems it reports
// by line. docs/fleet-file.md describes the format.
package fleetfile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/image/ref"
)

const maxFileBytes = 4 << 20

// Load is Parse for the file at path. It also resolves relative "oci:" images against the file's directory.
func Load(path string) (*pb.Fleet, error) {
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, fmt.Errorf("cannot locate the fleet file: %w", err)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the fleet file: %w", err)
	}
	defer file.Close()
	return parse(path, dir, file)
}

// Parse returns the normalised fleet that r declares. Every reference must resolve inside it.
// The error lists the faults in order, one on each line, as "name:line: cause; fix".
func Parse(name string, r io.Reader) (*pb.Fleet, error) {
	return parse(name, "", r)
}

func parse(name, dir string, r io.Reader) (*pb.Fleet, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFileBytes+1))
	if err != nil {
		return nil, fmt.Errorf("cannot read the fleet file: %w", err)
	}
	found := &faults{file: name}
	if len(data) > maxFileBytes {
		found.addf(1, "the file is larger than %d MiB; split it and apply the parts without --prune", maxFileBytes>>20)
		return nil, found
	}
	text, ok := decodeText(data, found)
	if !ok {
		return nil, found
	}
	f := read(text, dir, found)
	if found.any() {
		blameOddSpaces(text, found)
		return nil, found
	}
	return f, nil
}

// read goes on past faults wherever it can, so that one run reports them all.
func read(text, dir string, found *faults) *pb.Fleet {
	documents, ok := parseDocuments(text, found)
	if !ok {
		return nil
	}
	declared, root := decodeFleet(documents, found)
	if dir != "" {
		for _, pool := range declared.Pools {
			pool.Image = resolveLayout(pool.Image, dir)
		}
	}

	f, err := fleet.Normalize(declared)
	if problems, ok := errors.AsType[fleet.Problems](err); ok {
		locate(problems, root, found)
	} else if err != nil {
		found.addf(1, "%v", err)
	}
	return f
}

// resolveLayout makes a relative layout path absolute. It leaves a malformed image to Normalize.
func resolveLayout(image, dir string) string {
	parsed, err := ref.Parse(strings.TrimSpace(image))
	if err != nil || parsed.LayoutPath() == "" || filepath.IsAbs(parsed.LayoutPath()) {
		return image
	}
	return parsed.WithLayoutPath(filepath.Join(dir, parsed.LayoutPath())).String()
}

// locate gives each problem its line.
func locate(problems fleet.Problems, root *position, found *faults) {
	if len(problems) > fleet.MaxProblems {
		problems, found.truncated = problems[:fleet.MaxProblems], true
	}
	for _, problem := range problems {
		at := root.find(problem.Path)
		switch {
		case at.unreadable: // Its fault is reported already, and this one only follows from it.
		case problem.First != nil:
			first := root.find(problem.First)
			problem.Message = strings.Replace(problem.Message, ";", ", first on line "+strconv.Itoa(first.line)+";", 1)
			found.addf(at.line, "%v", problem)
		default:
			found.addf(at.line, "%v", problem)
		}
	}
}
