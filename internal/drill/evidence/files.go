package evidence

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

const (
	reportFile    = "report.json"
	signatureFile = "report.jws"
	maxFileBytes  = 64 << 20
)

// Files are the contents of a package's other files, by name.
type Files map[string][]byte

// Digests is what a report lists of them.
func (f Files) Digests() map[string]string {
	digests := map[string]string{}
	for name, content := range f {
		digests[name] = digest(content)
	}
	return digests
}

func digest(content []byte) string {
	sum := sha256.Sum256(content)
	return hex.EncodeToString(sum[:])
}

// Prepare makes a directory for Write. It replaces no earlier evidence.
func Prepare(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	entries, err := os.ReadDir(dir)
	if err == nil && len(entries) > 0 {
		return errors.New("it is not empty; name a new directory")
	}
	return err
}

// Write leaves the signature for last, so that a package that was cut short does not verify.
func Write(dir string, signed *pb.SignedDrillReport, files Files) error {
	write := func(name string, content []byte) error {
		return durable.WriteFile(filepath.Join(dir, name), content, 0o600)
	}
	for name, content := range files {
		if err := write(name, content); err != nil {
			return err
		}
	}
	if err := write(reportFile, signed.GetReport()); err != nil {
		return err
	}
	return write(signatureFile, []byte(signed.GetSignature()+"\n"))
}

// Verify returns a package's report, and that as it was signed, unless a file was changed, removed or added.
func Verify(dir string, roots *x509.CertPool) (*pb.DrillReport, []byte, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, nil, err
	}
	content, reportErr := read(dir, reportFile)
	signature, signatureErr := read(dir, signatureFile)
	if err := errors.Join(reportErr, signatureErr); err != nil {
		return nil, nil, err
	}
	report, err := Open(&pb.SignedDrillReport{Report: content, Signature: strings.TrimSpace(string(signature))}, roots)
	if err != nil {
		return nil, nil, err
	}
	var faults []error
	for _, name := range slices.Sorted(maps.Keys(report.GetFiles())) {
		if file, err := read(dir, name); err != nil {
			faults = append(faults, err)
		} else if digest(file) != report.GetFiles()[name] {
			faults = append(faults, fmt.Errorf("%s was changed after the report was signed", name))
		}
	}
	for _, entry := range entries {
		if name := entry.Name(); name != reportFile && name != signatureFile && report.GetFiles()[name] == "" {
			faults = append(faults, fmt.Errorf("%s is no part of what was signed; move it out", name))
		}
	}
	if len(faults) > 0 {
		return nil, nil, errors.Join(faults...)
	}
	return report, content, nil
}

func read(dir, name string) ([]byte, error) {
	path := filepath.Join(dir, name)
	switch info, err := os.Lstat(path); {
	case name != filepath.Base(name):
		return nil, fmt.Errorf("%q is not a name within the package", name)
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%s is missing", name)
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular() || info.Size() > maxFileBytes:
		return nil, fmt.Errorf("%s is not a regular file of at most %d MiB", name, maxFileBytes>>20)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxFileBytes))
}
