// Package identity names Bulkhead's sessions, and lets a destination verify who is calling it.
//
// A session is spiffe://DOMAIN/tenant/T/pool/P/session/S. Its X.509-SVID for a destination adds
// /dest/D. Its JWT-SVID has the session as subject, and the destination's origin URL as its only
// audience. Either is useless anywhere else, provided that destinations check it as [VerifyX509]
// and [VerifyJWT] do.
//
// Those checks are offline, so they accept an SVID until it expires, at most five minutes after it
// was signed, even if its session was paused or revoked since.
package identity

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
)

// maxIDBytes is the longest ID that the SPIFFE standard obliges everyone to accept.
const maxIDBytes = 2048

// labels precede the names in an ID's path. The last is optional.
var labels = [...]string{"tenant", "pool", "session", "dest"}

// ID is the SPIFFE ID of a session, alone or towards one destination. IDs compare with ==.
type ID struct {
	spiffe                             spiffeid.ID
	tenant, pool, session, destination string
}

// NewID returns a session's ID. The pool's name is without its tenant.
func NewID(td spiffeid.TrustDomain, tenant, pool, session string) (ID, error) {
	id, err := build(td, tenant, pool, session)
	if err != nil {
		return ID{}, fmt.Errorf("cannot make a session's SPIFFE ID: %w", err)
	}
	return id, nil
}

// ForDestination returns the session's ID towards a destination of its tenant.
func (id ID) ForDestination(destination string) (ID, error) {
	if id.destination != "" {
		return ID{}, fmt.Errorf("cannot add a destination to %s: it has one", id)
	}
	towards, err := build(id.TrustDomain(), id.tenant, id.pool, id.session, destination)
	if err != nil {
		return ID{}, fmt.Errorf("cannot add a destination to a SPIFFE ID: %w", err)
	}
	return towards, nil
}

// ParseID reads what [ID.String] returns, and refuses any other SPIFFE ID.
func ParseID(s string) (ID, error) {
	id, err := parse(s)
	if err != nil {
		return ID{}, fmt.Errorf("cannot parse SPIFFE ID %.256q: %w", s, err)
	}
	return id, nil
}

func parse(s string) (ID, error) {
	if len(s) > maxIDBytes {
		return ID{}, fmt.Errorf("it is longer than %d bytes", maxIDBytes)
	}
	parsed, err := spiffeid.FromString(s)
	if err != nil {
		return ID{}, err
	}
	var names []string
	rest := parsed.Path()
	for _, label := range labels {
		after, ok := strings.CutPrefix(rest, "/"+label+"/")
		if !ok {
			break
		}
		name, _, _ := strings.Cut(after, "/")
		names, rest = append(names, name), after[len(name):]
	}
	if rest != "" || len(names) < len(labels)-1 {
		return ID{}, errors.New("a session's path is /tenant/T/pool/P/session/S, with or without /dest/D")
	}
	return build(parsed.TrustDomain(), names...)
}

// build takes the names in the order of labels.
func build(td spiffeid.TrustDomain, names ...string) (ID, error) {
	const usualBytes = 256
	text := append(make([]byte, 0, usualBytes), "spiffe://"...)
	text = append(text, td.Name()...)
	for i, name := range names {
		if err := spiffeid.ValidatePathSegment(name); err != nil {
			return ID{}, fmt.Errorf("%s %.256q: %w", labels[i], name, err)
		}
		for _, part := range [...]string{"/", labels[i], "/", name} {
			text = append(text, part...)
		}
	}
	spiffe, err := spiffeid.FromString(string(text))
	if err != nil {
		return ID{}, err
	}
	if len(spiffe.String()) > maxIDBytes {
		return ID{}, fmt.Errorf("it would be longer than %d bytes", maxIDBytes)
	}
	id := ID{spiffe: spiffe, tenant: names[0], pool: names[1], session: names[2]}
	if len(names) == len(labels) {
		id.destination = names[3]
	}
	return id, nil
}

// TrustDomain returns the domain of the fleet that runs the session.
func (id ID) TrustDomain() spiffeid.TrustDomain { return id.spiffe.TrustDomain() }

// Tenant returns the name of the session's tenant.
func (id ID) Tenant() string { return id.tenant }

// Pool returns the name of the session's pool, without its tenant.
func (id ID) Pool() string { return id.pool }

// Session returns the session's id.
func (id ID) Session() string { return id.session }

// Destination returns the destination's name within the tenant, or "" if the ID has none.
func (id ID) Destination() string { return id.destination }

// IsZero reports whether the ID names no session.
func (id ID) IsZero() bool { return id.spiffe.IsZero() }

// SPIFFE returns the ID for use with go-spiffe.
func (id ID) SPIFFE() spiffeid.ID { return id.spiffe }

// String returns the ID as a URI, or "" for the zero ID.
func (id ID) String() string { return id.spiffe.String() }
