package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/identity/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	keyringFile = "keyring.json"
	caFile      = "ca.pem"
	tokenFile   = "operator.token"
)

// What a key is sealed for, so that one cannot be swapped for another in the log.
const (
	purposeCA   = "cluster CA"
	purposeX509 = "X.509-SVID root"
	purposeJWT  = "JWT-SVID key"
)

func defaultLimits() *wire.Limits {
	return &wire.Limits{
		Pending: 100_000, PendingPerTenant: 20_000, PendingBytesPerTenant: 64 << 20,
		EndedSessions: 10_000, HoldsPerScope: 16,
	}
}

type signingKeys struct {
	ca     *pki.CA
	issuer *issuer.Issuer
}

func (s *server) cluster() (cluster *wire.Cluster) {
	s.state.Read(func(st *state.State) { cluster = st.Cluster() })
	return cluster
}

// loadKeys unseals the fleet's keys, first setting the fleet up if the log is empty.
func (s *server) loadKeys(ctx context.Context) (signingKeys, error) {
	path := filepath.Join(s.DataDir, keyringFile)
	ring, err := keyring.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		if s.cluster() != nil {
			return signingKeys{}, fmt.Errorf("%s is missing, and the fleet's keys cannot be read without it; restore it from a backup", path)
		}
		ring, err = keyring.Create(path)
	}
	if err == nil && s.cluster() == nil {
		err = s.bootstrap(ctx, ring)
	}
	if err != nil {
		return signingKeys{}, err
	}

	cluster := s.cluster()
	if s.TrustDomain != "" && s.TrustDomain != cluster.GetTrustDomain() {
		return signingKeys{}, fmt.Errorf("this fleet's trust domain is %s and cannot become %s; leave out --trust-domain", cluster.GetTrustDomain(), s.TrustDomain)
	}
	keys, err := unsealKeys(ring, cluster)
	if err != nil {
		return signingKeys{}, fmt.Errorf("cannot read the fleet's keys with %s: %w", path, err)
	}
	return keys, durable.WriteFile(filepath.Join(s.DataDir, caFile), pki.EncodeCertificate(cluster.GetCa().GetCertificate()), 0o644)
}

func (s *server) bootstrap(ctx context.Context, ring *keyring.Keyring) error {
	// ca.pem is written only once a fleet is in the log. A new fleet in its place would pass for the old one.
	if _, err := os.Stat(filepath.Join(s.DataDir, caFile)); err == nil {
		return fmt.Errorf("cannot set up a fleet in %s: it has an earlier one's %s but not its log; restore raft.db from a backup, or use an empty directory", s.DataDir, caFile)
	}
	domain, now := spiffeid.RequireTrustDomainFromString(cmp.Or(s.TrustDomain, defaultTrustDomain)), time.Now()
	caCertificate, caKey, caErr := pki.NewCA(domain, now)
	x509Key, x509Err := issuer.NewX509Key(domain, now)
	jwtKey, jwtErr := issuer.NewJWTKey()
	if err := errors.Join(caErr, x509Err, jwtErr); err != nil {
		return err
	}
	seal := func(purpose string, key issuer.Key) *wire.SigningKey {
		sealedBy, sealed := ring.Seal(purpose, key.Private)
		return &wire.SigningKey{Id: key.ID, Certificate: key.Certificate, SealedBy: sealedBy, Sealed: sealed}
	}

	// The token is on disk before it counts, so that no crash leaves a fleet that nobody can use.
	token, hash := authz.NewToken("bh_")
	tokenPath := filepath.Join(s.DataDir, tokenFile)
	if err := durable.WriteFile(tokenPath, []byte(token+"\n"), 0o600); err != nil {
		return err
	}
	_, err := s.raft.Propose(ctx, &wire.Command{Kind: &wire.Command_Bootstrap{Bootstrap: &wire.Bootstrap{
		Operator: &wire.Token{Hash: hash, Name: "operator", Role: string(authz.Operator)},
		Cluster: &wire.Cluster{
			TrustDomain: domain.Name(), Epoch: 1, Lease: durationpb.New(s.Lease), Limits: defaultLimits(),
			Ca:       seal(purposeCA, issuer.Key{Certificate: caCertificate, Private: caKey}),
			X509Keys: []*wire.SigningKey{seal(purposeX509, x509Key)},
			JwtKeys:  []*wire.SigningKey{seal(purposeJWT, jwtKey)},
		},
	}}})
	if err == nil {
		s.Log.Info().Str("trust_domain", domain.Name()).Str("token_file", tokenPath).Msg("set up a new fleet")
	}
	return err
}

func unsealKeys(ring *keyring.Keyring, cluster *wire.Cluster) (keys signingKeys, err error) {
	unseal := func(purpose string, key *wire.SigningKey) issuer.Key {
		private, failure := ring.Unseal(purpose, key.GetSealedBy(), key.GetSealed())
		err = cmp.Or(err, failure)
		return issuer.Key{ID: key.GetId(), Certificate: key.GetCertificate(), Private: private}
	}
	ca := unseal(purposeCA, cluster.GetCa())
	x509Key, jwtKey := unseal(purposeX509, cluster.GetX509Keys()[0]), unseal(purposeJWT, cluster.GetJwtKeys()[0])
	if err != nil {
		return keys, err
	}
	if keys.ca, err = pki.LoadCA(ca.Certificate, ca.Private); err != nil {
		return keys, err
	}
	keys.issuer, err = issuer.New(spiffeid.RequireTrustDomainFromString(cluster.GetTrustDomain()), x509Key, jwtKey)
	return keys, err
}

// recordLease keeps in the log the longest lease that a node may hold, which deadlines count on.
// A longer lease is recorded before it is granted, and a shorter one once the old ones have run out.
func (s *server) recordLease(ctx context.Context) error {
	record := func() error {
		_, err := s.raft.Propose(ctx, &wire.Command{Kind: &wire.Command_SetLease{SetLease: &wire.SetLease{Lease: durationpb.New(s.Lease)}}})
		return err
	}
	switch recorded := s.cluster().GetLease().AsDuration(); {
	case s.Lease > recorded:
		return record()
	case s.Lease < recorded:
		timer := time.AfterFunc(recorded, func() {
			s.Log.Err(record()).Dur("lease_ms", s.Lease).Msg("shortening the lease that receipts count on")
		})
		context.AfterFunc(ctx, func() { timer.Stop() })
	}
	return nil
}
