package service

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// systemBundles are where Debian, Alpine, Red Hat and SUSE keep their roots, below /etc. Many are
// links to each other. The first is made if it is missing, since Go and static curls look there.
var systemBundles = []string{
	"ssl/certs/ca-certificates.crt",
	"pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
	"pki/tls/certs/ca-bundle.crt",
	"pki/tls/cert.pem",
	"ssl/ca-bundle.pem",
	"ssl/cert.pem",
}

// anchorDirs are what those systems rebuild their bundles from, as they do when a package is installed.
var anchorDirs = []string{"../usr/local/share/ca-certificates", "pki/ca-trust/source/anchors", "pki/trust/anchors"}

const anchorFile = "bulkhead-session.crt"

// A trustStore is the files in which the image's tools look for roots, open and waiting for a session's CA.
// Finding and copying them is most of the work and needs no CA, so a warm VM does that ahead.
type trustStore []trustFile

type trustFile struct {
	*os.File
	// end is where the image's own roots end.
	end int64
	// required is false for the image's store: whatever is odd about it, the variables still lead to ours.
	required bool
}

func openTrustStore(etc string) (store trustStore, err error) {
	open := func(name string, required bool) error {
		file, err := openTrustFile(filepath.Join(etc, name))
		if err == nil {
			file.required = required
			store = append(store, file)
		}
		return err
	}
	create := func(name string, content []byte, required bool) error {
		if err := writePublic(filepath.Join(etc, name), content); err != nil {
			return err
		}
		return open(name, required)
	}

	var roots []byte
	for _, name := range systemBundles {
		if bundle, err := readRegular(filepath.Join(etc, name)); err == nil {
			_ = open(name, false)
			if roots == nil {
				roots = bundle
			}
		}
	}
	if _, err := os.Stat(filepath.Join(etc, systemBundles[0])); errors.Is(err, fs.ErrNotExist) {
		_ = create(systemBundles[0], roots, false)
	}
	for i, dir := range anchorDirs {
		// Debian's and Alpine's is made in any case, for when ca-certificates is installed later.
		if _, err := os.Stat(filepath.Join(etc, dir)); err == nil || i == 0 {
			_ = create(filepath.Join(dir, anchorFile), nil, false)
		}
	}
	if err := errors.Join(create(guestproto.CAFile, nil, true), create(guestproto.BundleFile, roots, true)); err != nil {
		store.close()
		return nil, err
	}
	return store, nil
}

func openTrustFile(path string) (trustFile, error) {
	file, err := openPlain(path, os.O_WRONLY)
	if err != nil {
		return trustFile{}, err
	}
	info, err := file.Stat()
	if err != nil {
		return trustFile{}, errors.Join(err, file.Close())
	}
	return trustFile{File: file, end: info.Size()}, nil
}

// add puts the CA after the roots. A repeat, or a second name for one file, writes the same bytes again.
func (s trustStore) add(ca []byte) error {
	for _, file := range s {
		content := ca
		if file.end > 0 {
			content = slices.Concat([]byte("\n"), ca)
		}
		if _, err := file.WriteAt(content, file.end); err != nil && file.required {
			return err
		}
	}
	return nil
}

func (s trustStore) close() {
	for _, file := range s {
		closeFiles(file.File)
	}
}

func readRegular(path string) ([]byte, error) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil, fs.ErrNotExist
	}
	return os.ReadFile(path)
}

// writePublic takes the place of a dangling link.
func writePublic(path string, content []byte) error {
	if overwrite(path, content) == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	_ = os.Remove(path)
	return overwrite(path, content)
}
