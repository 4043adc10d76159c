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
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/cluster"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
)

const (
	membershipFile    = "membership.json"
	membershipVersion = 1
)

// readMembership returns nil for a directory that has none.
func readMembership(dir string) (*wire.Membership, error) {
	path := filepath.Join(dir, membershipFile)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	membership := &wire.Membership{}
	err = protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(data, membership)
	if membership.GetVersion() > membershipVersion {
		return nil, fmt.Errorf("%s has format version %d, and this release reads %d; run the release that wrote it", path, membership.GetVersion(), membershipVersion)
	}
	if err != nil || membership.GetVersion() == 0 || membership.GetId() == "" {
		return nil, fmt.Errorf("%s is damaged; %s", path, startAfresh)
	}
	return membership, nil
}

func writeMembership(dir string, membership *wire.Membership) error {
	membership.Version = membershipVersion
	data, err := protojson.MarshalOptions{UseProtoNames: true, Multiline: true}.Marshal(membership)
	if err != nil {
		return err
	}
	return durable.WriteFile(filepath.Join(dir, membershipFile), append(data, '\n'), 0o600)
}

const startAfresh = "if other servers have a quorum, remove this one and join it again with an empty directory; otherwise see `bulkhead server restore --help`"

func (s *server) path(name string) string { return filepath.Join(s.DataDir, name) }

func (s *server) has(name string) bool {
	_, err := os.Lstat(s.path(name))
	return !errors.Is(err, fs.ErrNotExist)
}

// enrol finds out who this server is, first founding or joining a fleet if it is of none. Each step
// is on disk before the next, so it can be interrupted anywhere.
func (s *server) enrol(ctx context.Context) (err error) {
	if s.membership, err = readMembership(s.DataDir); err != nil {
		return err
	}
	switch m := s.membership; {
	case m == nil && s.has(raftstore.LogFile):
		return fmt.Errorf("%s is missing; put it back, or %s", s.path(membershipFile), startAfresh)
	case m.GetHasLog() && !s.has(raftstore.LogFile):
		return fmt.Errorf("%s is missing, and with it what this server has promised the others; restore raft.db, or %s", s.path(raftstore.LogFile), startAfresh)
	case m.GetCa() != nil && s.Name != "" && s.Name != cluster.NameOf(m.GetId()):
		return fmt.Errorf("the server in %s is named %s and cannot become %s; leave out --name", s.DataDir, cluster.NameOf(m.GetId()), s.Name)
	case m.GetCa() != nil:
	case s.JoinToken != "":
		err = s.join(ctx)
	case m != nil || len(s.Peers) > 0:
		return fmt.Errorf("the server in %s has not joined a fleet; pass --join-token-file, or to start a new fleet leave out --addr and use an empty directory", s.DataDir)
	default:
		err = s.found()
	}
	if err != nil {
		return err
	}
	return s.unsealCA()
}

func (s *server) newID() string {
	name := cmp.Or(s.Name, defaultName())
	// A join that was cut short may have been admitted.
	if earlier := s.membership.GetId(); cluster.NameOf(earlier) == name {
		return earlier
	}
	return cluster.NewID(name)
}

func (s *server) found() error {
	// A new fleet in the place of an earlier one would pass for it.
	if s.has(caFile) {
		return fmt.Errorf("cannot set up a fleet in %s: it has an earlier one's %s but not its log; restore a backup, or use an empty directory", s.DataDir, caFile)
	}
	ring, err := keyring.Open(s.path(keyringFile))
	if errors.Is(err, fs.ErrNotExist) {
		ring, err = keyring.Create(s.path(keyringFile))
	}
	if err != nil {
		return err
	}
	certificate, key, err := pki.NewCA(spiffeid.RequireTrustDomainFromString(cmp.Or(s.TrustDomain, defaultTrustDomain)), time.Now())
	if err != nil {
		return err
	}
	s.membership = &wire.Membership{Id: s.newID(), Founder: true, Ca: seal(ring, purposeCA, issuer.Key{Certificate: certificate, Private: key})}
	return writeMembership(s.DataDir, s.membership)
}

func (s *server) join(ctx context.Context) error {
	if len(s.Peers) == 0 {
		return errors.New("cannot join a fleet without the address of one of its servers; pass --addr")
	}
	roots, err := pki.ParseCertificates(s.CACert)
	if err != nil {
		return fmt.Errorf("cannot join a fleet without its CA certificate: %w; pass a server's ca.pem as --cacert", err)
	}
	s.membership = &wire.Membership{Id: s.newID()}
	if err := writeMembership(s.DataDir, s.membership); err != nil {
		return err
	}
	keys, err := cluster.Join(ctx, s.Peers, pki.NodeToServer(roots[0], nil), s.self(), s.JoinToken, s.Log)
	if err != nil {
		return err
	}
	if err := durable.WriteFile(s.path(keyringFile), keys.GetKeyring(), 0o600); err != nil {
		return err
	}
	s.membership.Ca = keys.GetCa()
	s.Log.Info().Str("name", cluster.NameOf(s.membership.GetId())).Msg("joined the fleet")
	return writeMembership(s.DataDir, s.membership)
}

func (s *server) self() raftstore.Member {
	return raftstore.Member{ID: s.membership.GetId(), Address: s.Advertise}
}

// openCluster notes that the log exists before anything can be promised in it.
func (s *server) openCluster() error {
	ring, err := os.ReadFile(s.path(keyringFile))
	if err != nil {
		return err
	}
	s.cluster, err = cluster.Open(cluster.Config{
		Dir: s.DataDir, Self: s.self(), Found: s.membership.GetFounder(), Seeds: s.Peers,
		ListenTLS: s.certificate.listener(), DialTLS: s.certificate.toServer(),
		Keys: &wire.AdmitResponse{Ca: s.membership.GetCa(), Keyring: ring}, Lease: s.Lease, Timer: s.monitor.Time, Log: s.Log,
	}, s.state)
	if err != nil {
		return err
	}
	s.raft = s.cluster.Raft
	if s.membership.GetHasLog() {
		return nil
	}
	s.membership.HasLog = true
	if err := writeMembership(s.DataDir, s.membership); err != nil {
		return errors.Join(err, s.raft.Close())
	}
	return nil
}
