package scheduler

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/signing"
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
	purposeX509 = signing.PurposeX509
	purposeJWT  = signing.PurposeJWT
)

func defaultLimits() *wire.Limits {
	return &wire.Limits{
		Pending: 100_000, PendingPerTenant: 20_000, PendingBytesPerTenant: 64 << 20,
		EndedSessions: 10_000, HoldsPerScope: 16, Receipts: 10_000, ReceiptLines: 100_000,
	}
}

func (s *server) settings() (settings *wire.Cluster) {
	s.state.Read(func(st *state.State) { settings = st.Cluster() })
	return settings
}

func seal(ring *keyring.Keyring, purpose string, key issuer.Key) *wire.SigningKey {
	sealedBy, sealed := ring.Seal(purpose, key.Private)
	return &wire.SigningKey{Id: key.ID, Certificate: key.Certificate, SealedBy: sealedBy, Sealed: sealed}
}

// unsealCA lets the server certify itself, which it must before it can ask the others for the log.
func (s *server) unsealCA() (err error) {
	path, sealed := s.path(keyringFile), s.membership.GetCa()
	if s.ring, err = keyring.Open(path); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s is missing, and the fleet's keys cannot be read without it; copy it from another server, or from where you keep it", path)
	} else if err != nil {
		return err
	}
	key, err := s.ring.Unseal(purposeCA, sealed.GetSealedBy(), sealed.GetSealed())
	if err == nil {
		s.ca, err = pki.LoadCA(sealed.GetCertificate(), key)
	}
	if err != nil {
		return fmt.Errorf("cannot read the fleet's keys with %s: %w", path, err)
	}
	if domain := s.ca.TrustDomain().Name(); s.TrustDomain != "" && s.TrustDomain != domain {
		return fmt.Errorf("this fleet's trust domain is %s and cannot become %s; leave out --trust-domain", domain, s.TrustDomain)
	}
	return nil
}

// bootstrap writes the first command of a new fleet.
func (s *server) bootstrap(ctx context.Context) error {
	domain := s.ca.TrustDomain()
	x509Key, jwtKey, err := s.keys.Generate(ctx)
	if err != nil {
		return err
	}

	// The token is on disk before it counts, so that no crash leaves a fleet that nobody can use.
	token, hash := authz.NewToken("bh_")
	tokenPath := s.path(tokenFile)
	if err := durable.WriteFile(tokenPath, []byte(token+"\n"), 0o600); err != nil {
		return err
	}
	_, err = s.raft.Propose(ctx, &wire.Command{Kind: &wire.Command_Bootstrap{Bootstrap: &wire.Bootstrap{
		Operator: &wire.Token{Hash: hash, Name: "operator", Role: string(authz.Operator)},
		Cluster: &wire.Cluster{
			TrustDomain: domain.Name(), Epoch: 1, Lease: durationpb.New(s.Lease), Limits: defaultLimits(),
			Ca: s.membership.GetCa(), LogVersion: state.LogVersion,
			X509Keys: []*wire.SigningKey{x509Key},
			JwtKeys:  []*wire.SigningKey{jwtKey},
		},
	}}})
	if err == nil {
		s.Log.Info().Str("trust_domain", domain.Name()).Str("token_file", tokenPath).Msg("set up a new fleet")
	}
	return err
}
