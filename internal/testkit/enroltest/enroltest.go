// Package enroltest makes and checks the enrolment in the stored samples of a node and of a gateway.
package enroltest

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/uplink"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const name, server = "sample", "203.0.113.1:7400"

// New returns what a join leaves, under a CA whose key is thrown away.
func New(t *testing.T, version uint32, gateway bool) *wire.Enrolment {
	t.Helper()
	root, rootKey, newErr := pki.NewCA(spiffeid.RequireTrustDomainFromString("fleet.test"), time.Now())
	ca, loadErr := pki.LoadCA(root, rootKey)
	key, keyErr := pki.NewKey()
	if err := errors.Join(newErr, loadErr, keyErr); err != nil {
		t.Fatal(err)
	}
	certificate, issueErr := ca.IssueNode(pki.Node{Name: name, Enrolment: "1"}, key.Public(), time.Now(), time.Hour)
	if gateway {
		certificate, issueErr = ca.IssueGateway(pki.Gateway{Name: name, Enrolment: "1"}, key.Public(), time.Now(), time.Hour)
	}
	encoded, encodeErr := pki.EncodeKey(key)
	if err := errors.Join(issueErr, encodeErr); err != nil {
		t.Fatal(err)
	}
	return &wire.Enrolment{Version: version, Name: name, Key: encoded, Certificate: certificate, Root: root, Servers: []string{server}}
}

// Check opens an enrolment that New made as a daemon does, though without connecting. Its certificate may have expired.
func Check(t *testing.T, stored *wire.Enrolment) {
	t.Helper()
	link, err := uplink.New(uplink.Config{Enrolment: stored})
	if err != nil {
		t.Fatal(err)
	}
	defer link.Close()
	node, _ := pki.NodeOf(link.Certificate())
	gateway, _ := pki.GatewayOf(link.Certificate())
	if stored.GetName() != name || node.Name+gateway.Name != name || !slices.Equal(stored.GetServers(), []string{server}) {
		t.Errorf("it is of %q at %q, and its certificate of node %q or gateway %q", stored.GetName(), stored.GetServers(), node.Name, gateway.Name)
	}
}
