package service

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

func TestTrustOnEachKindOfImage(t *testing.T) {
	const ca, own = "the session's CA\n", "the image's roots"
	const debian, redHat = "ssl/certs/ca-certificates.crt", "pki/ca-trust/extracted/pem/tls-ca-bundle.pem"
	for name, image := range map[string]struct {
		bundle, anchors string
		links           map[string]string
	}{
		"Debian":          {bundle: debian, anchors: "../usr/local/share/ca-certificates"},
		"Alpine":          {bundle: debian, links: map[string]string{"ssl/cert.pem": debian}},
		"Red Hat":         {bundle: redHat, anchors: "pki/ca-trust/source/anchors", links: map[string]string{"pki/tls/certs/ca-bundle.crt": redHat, "pki/tls/cert.pem": redHat}},
		"bare":            {},
		"a dangling link": {links: map[string]string{debian: "gone"}},
	} {
		t.Run(name, func(t *testing.T) {
			etc := filepath.Join(t.TempDir(), "etc")
			must(t, os.MkdirAll(filepath.Join(etc, image.anchors), 0o755))
			want, stores := ca, []string{debian}
			if image.bundle != "" {
				must(t, writePublic(filepath.Join(etc, image.bundle), []byte(own)))
				want, stores = own+"\n"+ca, append(stores, image.bundle)
			}
			for link, target := range image.links {
				must(t, os.MkdirAll(filepath.Dir(filepath.Join(etc, link)), 0o755))
				must(t, os.Symlink(filepath.Join(etc, target), filepath.Join(etc, link)))
				stores = append(stores, link)
			}
			s := &service{etc: etc}
			must(t, s.addCA([]byte(ca)))
			must(t, s.addCA([]byte(ca)))
			s.trust.close()

			holds := func(path, want string) {
				t.Helper()
				if got, err := os.ReadFile(path); string(got) != want {
					t.Errorf("%s has %q (%v), want %q", path, got, err, want)
				}
			}
			for _, store := range stores {
				holds(filepath.Join(etc, store), want)
			}
			if image.anchors != "" {
				holds(filepath.Join(etc, image.anchors, "bulkhead-session.crt"), ca)
			}
			paths := map[string]string{}
			for _, entry := range guestproto.TrustEnv() {
				name, path, _ := strings.Cut(entry, "=")
				paths[name] = filepath.Join(etc, "..", path)
			}
			holds(paths["SSL_CERT_FILE"], want)
			holds(paths["NODE_EXTRA_CA_CERTS"], ca)
		})
	}
}

func TestARehearsalLeavesTheRootsAsTheyWereAndBindsNothing(t *testing.T) {
	etc := newEtc(t)
	bundle := filepath.Join(etc, systemBundles[0])
	must(t, writePublic(bundle, []byte("roots")))
	s := &service{etc: etc, accounts: accounts{dir: etc}}
	files := func() (contents string) {
		must(t, filepath.WalkDir(filepath.Dir(etc), func(path string, _ fs.DirEntry, err error) error {
			if content, _ := readRegular(path); len(content) > 0 && path != filepath.Join(etc, guestproto.BundleFile) {
				contents += path + ": " + string(content) + "\n"
			}
			return err
		}))
		return contents
	}
	before := files()
	must(t, s.rehearse(guestproto.Binding{Hostname: "rehearsal", CA: []byte("rehearsal")}))
	if after := files(); after != before || s.binding != nil {
		t.Errorf("the binding is %v, and the files went from\n%s\nto\n%s", s.binding, before, after)
	}

	must(t, s.bind(guestproto.Binding{CA: []byte("CA")}))
	for path, want := range map[string]string{systemBundles[0]: "roots\nCA", guestproto.BundleFile: "roots\nCA", guestproto.CAFile: "CA"} {
		if got, err := os.ReadFile(filepath.Join(etc, path)); string(got) != want {
			t.Errorf("after the bind %s has %q (%v), want %q", path, got, err, want)
		}
	}
}

func TestAPublicFileKeepsNothingOfALongerOne(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	must(t, errors.Join(writePublic(path, []byte("longer")), writePublic(path, []byte("new"))))
	if content, err := os.ReadFile(path); string(content) != "new" {
		t.Errorf("it has %q (%v)", content, err)
	}
}
