//go:build !race

package scan

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"regexp"
	"strings"

	"github.com/mholt/archives"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

// These bound what all the archives in one artifact unpack to. Going over any of them is a finding.
const (
	maxExpandedBytes = 512 << 20
	maxEntries       = 50_000
	maxDepth         = 6
)

var errTooLarge = errors.New("over a limit")

// place says where a file was found.
type place struct {
	// label is for findings, and name is the file's own.
	label, name string
	mode        fs.FileMode
	depth       int
}

// walker unpacks in memory, so no name or link in an archive is ever followed.
type walker struct {
	secrets     *secretFinder
	report      *report
	bytesLeft   int64
	entriesLeft int
}

func (w *walker) examine(ctx context.Context, at place, content []byte) {
	if rule := executableKind(at, content); rule != "" {
		w.report.add(api.FindingExecutable, rule, at.label, 0)
	}
	if rule := identify(sealed, content); rule != "" {
		w.report.add(api.FindingUnscanned, rule, at.label, 0)
	}
	known := w.report.secretCount
	format := containerOf(ctx, content)
	if format != nil {
		w.noteUnopened(at, w.open(ctx, at, format, content))
	}
	// Each further look is spared once it would only find the same again. An archive is searched as it
	// is for its comments, unless it is the nameless one that the node made of a directory, which has none.
	if isDirectory := format != nil && at.label == "" && at.depth == 0; w.report.secretCount == known && !isDirectory {
		w.search(ctx, at, content)
	}
	if format != nil {
		return
	}
	w.examinePatch(at, content)
	if w.report.secretCount == known {
		w.search(ctx, at, narrow(content))
	}
	if w.report.secretCount == known {
		w.noteUnopened(at, w.decode(ctx, at, content))
	}
}

func (w *walker) noteUnopened(at place, err error) {
	if errors.Is(err, errTooLarge) {
		w.report.add(api.FindingUnscanned, "too_large", at.label, 0)
	} else if err != nil {
		w.report.add(api.FindingUnscanned, "unreadable", at.label, 0)
	}
}

// decode takes each block of base64 for an entry of an archive.
func (w *walker) decode(ctx context.Context, at place, content []byte) error {
	for line, plain := range base64Blocks(content) {
		w.entriesLeft, w.bytesLeft = w.entriesLeft-1, w.bytesLeft-int64(len(plain))
		if at.depth >= maxDepth || w.entriesLeft < 0 || w.bytesLeft < 0 {
			return errTooLarge
		}
		w.examine(ctx, place{label: within(at.label, fmt.Sprint("base64 at line ", line)), depth: at.depth + 1}, plain)
	}
	return nil
}

func (w *walker) examinePatch(at place, content []byte) {
	report := func(hint string, pattern *regexp.Regexp, kind, rule string) {
		if !bytes.Contains(content, []byte(hint)) { // Far faster than the pattern.
			return
		}
		if span := pattern.FindIndex(content); span != nil {
			w.report.add(kind, rule, at.label, 1+bytes.Count(content[:span[0]], []byte("\n")))
		}
	}
	report("mode 100", patchedExecutable, api.FindingExecutable, "patch_mode")
	report("mode 120000", patchedLink, api.FindingEscape, "patch_link")
	report("GIT binary", patchedBinary, api.FindingUnscanned, "binary_patch")
}

func (w *walker) search(ctx context.Context, at place, content []byte) {
	seen := map[secret]bool{}
	for found := range w.secrets.find(ctx, at.name, content) {
		if !seen[found] && !w.report.addSecret(found, at.label) {
			return
		}
		seen[found] = true
	}
}

func (w *walker) open(ctx context.Context, at place, format archives.Format, content []byte) error {
	if at.depth >= maxDepth {
		return errTooLarge
	}
	if extractor, ok := format.(archives.Extractor); ok {
		unread := bytes.NewReader(content)
		err := extractor.Extract(ctx, unread, func(ctx context.Context, entry archives.FileInfo) error { return w.enter(ctx, at, entry) })
		if _, isTar := format.(archives.Tar); isTar && err == nil {
			// What follows the end may be another archive, which some tools read instead.
			rest := bytes.TrimLeft(content[len(content)-unread.Len():], "\x00")
			w.examine(ctx, place{label: at.label, depth: at.depth + 1}, rest)
		}
		return err
	}
	plain, err := w.expand(format.(archives.Decompressor).OpenReader(bytes.NewReader(content)))
	if err == nil {
		w.examine(ctx, place{label: at.label, name: strings.TrimSuffix(at.name, path.Ext(at.name)), depth: at.depth + 1}, plain)
	}
	return err
}

func (w *walker) enter(ctx context.Context, archive place, entry archives.FileInfo) error {
	if w.entriesLeft--; w.entriesLeft < 0 {
		return errTooLarge
	}
	at := place{label: within(archive.label, entry.NameInArchive), name: entry.NameInArchive, mode: entry.Mode(), depth: archive.depth + 1}
	for found := range w.secrets.find(ctx, "", []byte(entry.NameInArchive+"\n"+entry.LinkTarget)) {
		at.label, found.line = within(archive.label, redacted), 0
		w.report.addSecret(found, at.label)
		break
	}
	switch {
	case leavesFolder(entry.NameInArchive):
		w.report.add(api.FindingEscape, "name", at.label, 0)
	// Some formats do not say where a link leads.
	case leavesFolder(entry.LinkTarget), entry.Mode().Type() == fs.ModeSymlink && entry.LinkTarget == "":
		w.report.add(api.FindingEscape, "link", at.label, 0)
	case entry.Mode()&fs.ModeDevice != 0:
		w.report.add(api.FindingEscape, "device", at.label, 0)
	}
	// Whatever an entry claims to be, what it holds is looked at.
	if !entry.Mode().IsRegular() {
		if at.mode = 0; entry.Size() == 0 {
			return nil
		}
	}
	content, err := w.expand(entry.Open())
	if err == nil {
		w.examine(ctx, at, content)
	} else if !errors.Is(err, errTooLarge) {
		w.report.add(api.FindingUnscanned, "unreadable", at.label, 0)
		return nil
	}
	return err
}

func within(archive, name string) string {
	if archive == "" {
		return name
	}
	return archive + "!" + name
}

// expand reads what was just opened. One file may be as large as an artifact.
func (w *walker) expand(r io.ReadCloser, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	defer r.Close()
	limit := max(0, min(w.bytesLeft, fleet.MaxArtifactMiB<<20))
	content, err := io.ReadAll(io.LimitReader(r, limit+1))
	if w.bytesLeft -= int64(len(content)); int64(len(content)) > limit {
		return nil, errTooLarge
	}
	return content, err
}
