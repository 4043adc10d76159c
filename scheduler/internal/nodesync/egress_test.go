package nodesync

import (
	"fmt"
	"path/filepath"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func newView(t *testing.T) *egressView {
	ring, err := keyring.Create(filepath.Join(t.TempDir(), "keyring"))
	if err != nil {
		t.Fatal(err)
	}
	return &egressView{ring: ring}
}

func (v *egressView) messages(whole bool, entries ...state.EgressEntry) (sent []*wire.FollowResponse, err error) {
	news := &state.EgressNews{Position: &wire.Position{Index: 1}, Fleet: &fleet.Compiled{}, Whole: whole, Entries: entries}
	err = v.tell(news, &wire.FollowResponse{}, func(message *wire.FollowResponse) error {
		sent = append(sent, message)
		return nil
	})
	return sent, err
}

func TestALargeFleetIsSentInPartsAndThenOnlyItsChanges(t *testing.T) {
	view, spec := newView(t), &pb.SessionSpec{Pool: "acme/support", User: "ana@example.test"}
	entries := make([]state.EgressEntry, 100_000)
	for i := range entries {
		entries[i] = state.EgressEntry{Owner: state.Owner{Session: fmt.Sprintf("s-%016d", i)}, Spec: spec, Node: "node-1"}
	}
	sent, err := view.messages(true, entries...)
	sessions := 0
	for i, message := range sent {
		last := i == len(sent)-1
		if sessions += len(message.GetEgress().GetSessions()); proto.Size(message) > 2*chunkBytes || message.GetMore() == last || (message.GetPosition() != nil) != last {
			t.Errorf("part %d of %d has %d bytes, more=%v and position %v", i+1, len(sent), proto.Size(message), message.GetMore(), message.GetPosition())
		}
	}
	if err != nil || sessions != len(entries) {
		t.Fatalf("%d sessions were sent: %v", sessions, err)
	}

	entries[1].Held = true
	sent, err = view.messages(true, entries[1:]...)
	want := &wire.EgressUpdate{
		Sessions:        []*wire.EgressSession{{Id: entries[1].Owner.Session, Pool: spec.Pool, User: spec.User, Node: "node-1", Held: true}},
		RemovedSessions: []string{entries[0].Owner.Session},
	}
	if err != nil || len(sent) != 1 || sent[0].GetSnapshot() || !proto.Equal(sent[0].GetEgress(), want) {
		t.Errorf("two changes took %d messages (%v)", len(sent), err)
	}
}

func TestASecretUnsealsOnlyAsItself(t *testing.T) {
	view, secret := newView(t), &wire.SealedSecret{Tenant: "acme", Session: "s1", Name: "key"}
	secret.SealedBy, secret.Sealed = view.ring.Seal(SecretPurpose(secret), []byte("value"))
	for i, move := range []func(*wire.SealedSecret){
		func(*wire.SealedSecret) {},
		func(s *wire.SealedSecret) { s.Tenant = "globex" },
		func(s *wire.SealedSecret) { s.Session = "" },
		func(s *wire.SealedSecret) { s.Name = "other" },
	} {
		moved := proto.CloneOf(secret)
		move(moved)
		sent, err := view.messages(false, state.EgressEntry{Owner: state.OwnerOf(moved.Tenant, moved.Session), Secrets: []*wire.SealedSecret{moved}})
		if opened := err == nil && string(sent[0].GetEgress().GetSecrets()[0].GetValue()) == "value"; opened != (i == 0) {
			t.Errorf("as %q it gave %v, %v", SecretPurpose(moved), sent, err)
		}
	}
}
