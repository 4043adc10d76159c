package service

import (
	"bytes"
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

// trust makes the image's tools trust the session's CA besides their own roots. It can be repeated.
func trust(etc string, ca []byte) error {
	if len(ca) == 0 {
		return nil
	}
	var roots []byte
	for _, name := range systemBundles {
		path := filepath.Join(etc, name)
		bundle, err := readRegular(path)
		if err != nil {
			continue
		}
		if !bytes.Contains(bundle, ca) {
			bundle = slices.Concat(bundle, []byte("\n"), ca)
			// Whatever is odd about the image's store, the variables still lead to ours.
			_ = os.WriteFile(path, bundle, 0o644)
		}
		if roots == nil {
			roots = bundle
		}
	}
	if roots == nil {
		roots = ca
	}
	if _, err := os.Stat(filepath.Join(etc, systemBundles[0])); errors.Is(err, fs.ErrNotExist) {
		_ = writePublic(filepath.Join(etc, systemBundles[0]), roots)
	}
	for i, dir := range anchorDirs {
		// Debian's and Alpine's is made in any case, for when ca-certificates is installed later.
		if _, err := os.Stat(filepath.Join(etc, dir)); err == nil || i == 0 {
			_ = writePublic(filepath.Join(etc, dir, anchorFile), ca)
		}
	}
	return errors.Join(writePublic(filepath.Join(etc, guestproto.CAFile), ca), writePublic(filepath.Join(etc, guestproto.BundleFile), roots))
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

// prepareTrust does what trust would that needs no CA: it makes our own files, empty, and has the overlay copy the image's bundles up.
func prepareTrust(etc string) {
	_ = os.MkdirAll(filepath.Join(etc, filepath.Dir(systemBundles[0])), 0o755)
	for _, name := range []string{filepath.Join(anchorDirs[0], anchorFile), guestproto.CAFile, guestproto.BundleFile} {
		_ = writePublic(filepath.Join(etc, name), nil)
	}
	for _, name := range slices.Concat(systemBundles, anchorDirs) {
		if _, err := readRegular(filepath.Join(etc, name)); err == nil {
			_ = writePlain(filepath.Join(etc, name), 0, nil)
		}
	}
}
