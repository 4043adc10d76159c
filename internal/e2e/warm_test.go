package e2e

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/hosttest"
)

// checkDensity takes one VM from warm to claimed, parked and woken. It needs an empty node, and leaves one.
func (f *fleet) checkDensity(t *testing.T) {
	address, feed := servePlain(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "fed") })
	private := rand.Text()
	keepWarm := func(count int) {
		f.applyBusybox("dense", fmt.Sprintf("memory: 256MiB, warm: %d, park_after: 2s, tools: [feed/read], env: {PRIVATE: x%s}", count, private), feed)
	}
	keepWarm(1)
	warm := f.awaitWarm("demo/dense")
	vmm := f.vmm(warm)
	used := hosttest.CPUTime(vmm)
	f.wantKeptFrozen(warm)
	equal(t, "free cores beside a warm VM", f.node("node-1").GetFreeCores(), 2)
	equal(t, "the pool's environment is in the warm VM's memory", f.hasInMemory(warm, private), false)
	equal(t, "CPU time while it was warm", hosttest.CPUTime(vmm), used)

	// It spins until it is told otherwise, so that it is seen on its first cores.
	first := f.await(f.detach("demo/dense", "until [ -e /tmp/rest ]; do :; done; "+rememberer), api.SessionRunning)
	id := first.GetId()
	equal(t, "a warm start", first.GetWarmStart(), true)
	equal(t, "the claimed VMM", f.vmm(first), vmm)
	f.wantOnItsCores(first)
	f.wantOwnIdentity(first, f.exec(id, "cat $SSL_CERT_FILE; touch /tmp/rest"))

	equal(t, "CPUs while it is parked", len(f.await(id, api.SessionParked).GetCpus()), 0)
	parked, used := time.Now(), hosttest.CPUTime(vmm)
	equal(t, "the pool's environment is in the claimed VM's memory", f.hasInMemory(first, private), true)

	f.stopScope("session", "pause", id)
	f.refused("paused", "session", "wake", id)
	f.wantKeptFrozen(first)
	f.stopScope("session", "resume", id)
	equal(t, "state after the pause", f.session(id).GetState(), api.SessionParked)

	// On the same idle node, the next claim gets the same core. A pause has it keep that.
	replacement := f.vmm(f.awaitWarm("demo/dense", warm))
	second := f.await(f.detach("demo/dense", "while :; do :; done"), api.SessionRunning)
	keepWarm(0)
	f.stopScope("session", "pause", second.GetId())
	if got := f.vmm(second); got != replacement || got == vmm || !cpusOf(second).Equals(cpusOf(first)) {
		t.Fatalf("the second claim has VMM %d on CPUs %v, want %d on %v", got, second.GetCpus(), replacement, first.GetCpus())
	}

	// The time that it spends parked is what its clock must make up.
	behind := min(f.longPause, time.Minute)
	time.Sleep(time.Until(parked.Add(behind)))
	equal(t, "CPU time while it was parked", hosttest.CPUTime(vmm), used)
	before := time.Now().Unix()
	now, err := strconv.ParseInt(strings.TrimSpace(f.exec(id, "date +%s; "+spinInBackground)), 10, 64)
	check(t, err)
	if now < before-int64(behind/2/time.Second) || now > time.Now().Unix() {
		t.Errorf("after %s parked the guest's clock says %d, and the host's %d", behind, now, before)
	}
	f.wantApart(f.session(id), second)
	f.wantHelpers(first)
	equal(t, "the woken VMM", f.vmm(first), vmm)
	equal(t, "what it remembers", f.tell(id, "woken"), f.firstWord(id)+" woken")
	equal(t, "what it fetches", f.exec(id, "wget -qO- http://"+address+"/x"), "fed\n")

	f.ok("session", "stop", id, second.GetId(), "--grace", "0s")
	f.until("the node has no warm VM", func() bool { return f.node("node-1").GetWarmVms() == 0 })
	f.wantNoVMs("node-1")
}

func (f *fleet) wantOnItsCores(session *pb.Session) {
	f.t.Helper()
	if strays := f.strayThreads(session); len(strays) > 0 {
		f.t.Fatalf("session %s has CPUs %v, and the stray threads %v", session.GetId(), session.GetCpus(), strays)
	}
}

func (f *fleet) wantOwnIdentity(session *pb.Session, trusted string) {
	f.t.Helper()
	claims, err := base64.RawURLEncoding.DecodeString(strings.Split(f.ok("identity", "jwt", session.GetId(), "--dest", "feed"), ".")[1])
	check(f.t, err)
	if want := "/tenant/demo/pool/dense/session/" + session.GetId() + `"`; !strings.Contains(string(claims), want) {
		f.t.Errorf("its JWT says %s, want a subject that ends in %s", claims, want)
	}
	roots, err := pki.ParseCertificates([]byte(trusted))
	check(f.t, err)
	if len(roots) != 1 || !strings.Contains(roots[0].Subject.String(), session.GetId()) {
		f.t.Errorf("its guest trusts %d CAs, the first of them %s; want only its own", len(roots), roots[0].Subject)
	}
}

// hasInMemory searches the pages that a VM's host processes have written, which include all of its guest's.
func (f *fleet) hasInMemory(session *pb.Session, text string) bool {
	f.t.Helper()
	return slices.ContainsFunc(f.processesOf(session), func(pid int) bool {
		maps := procFile(pid, "maps")
		if maps == "" { // A kernel thread.
			return false
		}
		pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
		check(f.t, err)
		defer pagemap.Close()
		memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
		check(f.t, err)
		defer memory.Close()
		page := make([]byte, os.Getpagesize())
		size := int64(len(page))
		for line := range strings.Lines(maps) {
			var from, to int64
			var mode string
			if _, err := fmt.Sscanf(line, "%x-%x %s", &from, &to, &mode); err != nil || !strings.HasPrefix(mode, "rw") {
				continue
			}
			entries := make([]byte, (to-from)/size*8)
			_, err := pagemap.ReadAt(entries, from/size*8)
			check(f.t, err)
			for entry := range slices.Chunk(entries, 8) {
				const presentOrSwapped = 3 << 62
				if binary.NativeEndian.Uint64(entry)&presentOrSwapped != 0 {
					if n, _ := memory.ReadAt(page, from); bytes.Contains(page[:n], []byte(text)) { // A device's page cannot be read.
						return true
					}
				}
				from += size
			}
		}
		return false
	})
}
