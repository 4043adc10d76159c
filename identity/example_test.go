package identity_test

import (
	"fmt"
	"log"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/identity"
)

// A destination keeps the fleet's bundle, and checks every bearer token against its own origin.
func ExampleVerifyJWT() {
	// In real use the bundle comes from the API's GetBundle, and the token from a request.
	fleet := newFleet()
	document, token := must(fleet.Bundle().Marshal()), fleet.token(time.Now())

	bundle, err := spiffebundle.Parse(spiffeid.RequireTrustDomainFromString("fleet.example.test"), document)
	if err != nil {
		log.Fatal(err)
	}
	id, err := identity.VerifyJWT(token, bundle, "acme", "https://tickets.example.test")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("called by session", id.Session(), "of pool", id.Pool())

	_, err = identity.VerifyJWT(token, bundle, "globex", "https://tickets.example.test")
	fmt.Println(err)
	// Output:
	// called by session s-1 of pool support
	// cannot verify JWT-SVID: it belongs to tenant "acme", not "globex"
}

func ExampleParseID() {
	id, err := identity.ParseID("spiffe://fleet.example.test/tenant/acme/pool/support/session/s-1/dest/tickets")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(id.Tenant(), id.Pool(), id.Session(), id.Destination())
	// Output: acme support s-1 tickets
}
