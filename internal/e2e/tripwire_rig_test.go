package e2e

import (
	"archive/tar"
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

const webhookSecret = "the-operator-and-the-servers-know"

// pager is an operator's webhook. It checks signatures as docs/tripwires.md says to.
type pager struct {
	flags []string

	mu    sync.Mutex
	trips []*pb.Trip
}

func startPager(t *testing.T) *pager {
	p := &pager{}
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			return // The test has killed the server.
		}
		sent, signature, _ := strings.Cut(strings.TrimPrefix(r.Header.Get("Bulkhead-Signature"), "t="), ",v1=")
		mac, trip := hmac.New(sha256.New, []byte(webhookSecret)), &pb.Trip{}
		mac.Write([]byte(sent + "." + string(body)))
		if err := protojson.Unmarshal(body, trip); err != nil || signature != fmt.Sprintf("%x", mac.Sum(nil)) {
			t.Errorf("the webhook got %s with %v (%v)", body, r.Header, err)
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		p.trips = append(p.trips, trip)
	}))
	t.Cleanup(server.Close)
	secretFile := filepath.Join(t.TempDir(), "webhook.secret")
	check(t, os.WriteFile(secretFile, []byte(webhookSecret+"\n"), 0o600))
	p.flags = []string{"--webhook-url", server.URL, "--webhook-secret-file", secretFile}
	return p
}

// next waits for the oldest trip that has not been read, which must be like "pause dns_tunnel by node-1".
func (p *pager) next(f *fleet, session, want string) (trip *pb.Trip) {
	f.t.Helper()
	f.until("the webhook is told: "+want, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		if len(p.trips) > 0 {
			trip, p.trips = p.trips[0], p.trips[1:]
		}
		return trip != nil
	})
	if trip.GetSession() != session || trip.GetAction()+" "+trip.GetTripwire()+" by "+trip.GetSeenBy() != want {
		f.t.Fatalf("the webhook is told %v, want %s of %s", trip, want, session)
	}
	return trip
}

// awaitPause also waits for the receipt, and checks that the kernel has frozen the session.
func (p *pager) awaitPause(f *fleet, id, tripwire, seenBy string) {
	f.t.Helper()
	trip := p.next(f, id, "pause "+tripwire+" by "+seenBy)
	f.until("the receipt is confirmed", func() bool {
		show := f.start("", "receipt", "show", trip.GetReceipt(), "--json")
		return show.cmd.Wait() == nil && decode(f, show.stdout.String(), &pb.Receipt{}).GetConfirmed()
	})
	session := f.session(id)
	if holds := session.GetHolds(); session.GetState() != api.SessionPaused || len(holds) != 1 || holds[0].GetKind() != api.HoldTripwire || !f.frozenByKernel(session) {
		f.t.Fatalf("it is not frozen by one tripwire's hold: %v", session)
	}
}

func (f *fleet) frozenByKernel(session *pb.Session) (frozen bool) {
	for _, cgroup := range f.traces(session.GetNode(), f.vmOf(session))["cgroup"] {
		check(f.t, filepath.WalkDir(cgroup, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && slices.Contains([]string{"freezer.state", "cgroup.events"}, entry.Name()) {
				state := f.read(path)
				frozen = frozen || state == "FROZEN\n" || strings.Contains(state, "frozen 1")
			}
			return err
		}))
	}
	return frozen
}

// loggedOf counts the lines of a daemon's log that are about a session, and have this text.
func (f *fleet) loggedOf(daemon, session, text string) (lines int) {
	for line := range strings.Lines(f.read(filepath.Join(f.dir, daemon+".log"))) {
		if strings.Contains(line, session) && strings.Contains(line, text) {
			lines++
		}
	}
	return lines
}

// pipLayer has Debian's pip, and the rest of the standard library, from this host. The image has only python3-minimal.
func pipLayer(t *testing.T) v1.Layer {
	var layer bytes.Buffer
	archive, root := tar.NewWriter(&layer), os.DirFS("/")
	for _, dir := range []string{"usr/lib/python3.11", "usr/lib/python3/dist-packages/pip"} {
		if _, err := fs.Stat(root, dir); err != nil {
			testkit.Missing(t, "/%s, from Debian 12's python3-pip", dir)
		}
		check(t, fs.WalkDir(root, dir, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.IsDir() && !entry.Type().IsRegular() {
				return err
			}
			if strings.HasPrefix(entry.Name(), "config-") || entry.Name() == "test" {
				return fs.SkipDir
			}
			info, err := entry.Info()
			check(t, err)
			header, err := tar.FileInfoHeader(info, "")
			check(t, err)
			header.Name = path
			if err := archive.WriteHeader(header); err != nil || entry.IsDir() {
				return err
			}
			content, err := fs.ReadFile(root, path)
			check(t, err)
			_, err = archive.Write(content)
			return err
		}))
	}
	check(t, archive.Close())
	return static.NewLayer(layer.Bytes(), types.OCIUncompressedLayer)
}
