package scheduler

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/random"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/backup"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/cluster"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Recovery makes a stopped server the only member of a new Raft cluster, from a state that may lack the
// fleet's last writes. It takes a new id, so no server of the old cluster can speak Raft with it.
type Recovery struct {
	DataDir string
	// Name is the server's. If empty, it is the one that the server had, or else the host's.
	Name string
	// DryRun makes every check, and changes nothing.
	DryRun bool
}

// Summary describes the state in a backup or a stopped server, as it was before any recovery.
type Summary struct {
	TrustDomain string `json:"trust_domain"`
	// Of two survivors, the one with the higher epoch, then term, then index has lost less. A backup has no term.
	Epoch uint64 `json:"epoch,string"`
	Term  uint64 `json:"term,string,omitzero"`
	Index uint64 `json:"index,string"`
	// AsOf is the time of the backup, or of the last write if the log has it.
	AsOf              time.Time `json:"as_of,omitzero"`
	Lease             string    `json:"lease"`
	Pools             int       `json:"pools"`
	Nodes             int       `json:"nodes"`
	StartedSessions   int       `json:"started_sessions"`
	UnstartedSessions int       `json:"unstarted_sessions"`
	// TokenFile and OldFiles say where a recovery has put the new operator token, and what it replaced.
	TokenFile string `json:"token_file,omitzero"`
	OldFiles  string `json:"old_files,omitzero"`
}

// salvage is a state to recover from.
type salvage struct {
	store    *state.Store
	settings *wire.Cluster
	summary  Summary
}

func newSalvage(store *state.Store, asOf time.Time) (found salvage, err error) {
	store.Read(func(s *state.State) {
		compiled, _ := s.Fleet()
		found = salvage{store, s.Cluster(), Summary{
			TrustDomain: s.Cluster().GetTrustDomain(), Epoch: s.Position().GetEpoch(), Index: s.Position().GetIndex(), AsOf: asOf.UTC(),
			Lease: s.Cluster().GetLease().AsDuration().String(), Pools: len(compiled.Pools), Nodes: len(s.Nodes()),
		}}
		for session := range s.Sessions(0) {
			switch {
			case session.Ended():
			case session.Started():
				found.summary.StartedSessions++
			default:
				found.summary.UnstartedSessions++
			}
		}
	})
	if found.settings == nil {
		return found, errors.New("it holds no fleet")
	}
	return found, nil
}

func readBackup(content []byte) (salvage, error) {
	store, taken, err := backup.Read(bytes.NewReader(content), int64(len(content)))
	if err != nil {
		return salvage{}, err
	}
	return newSalvage(store, taken)
}

// InspectBackup reads a backup as a restore would, and describes it.
func InspectBackup(content []byte) (Summary, error) {
	found, err := readBackup(content)
	return found.summary, err
}

// Restore starts from a backup, and the keyring that opens it. The data directory must be empty or absent.
func (r Recovery) Restore(content []byte, keyringPath string) (Summary, error) {
	found, err := readBackup(content)
	if err != nil {
		return Summary{}, fmt.Errorf("cannot use the backup: %w", err)
	}
	ring, ringErr := found.readKeyring(keyringPath)
	id, idErr := recoveredID(r.Name)
	if err := cmp.Or(ringErr, idErr, checkEmpty(r.DataDir)); err != nil || r.DryRun {
		return found.summary, err
	}
	unlock, err := durable.LockDir(r.DataDir)
	if err != nil {
		return Summary{}, err
	}
	defer unlock()
	if err := checkEmpty(r.DataDir); err != nil { // Again, now that nobody can fill it.
		return Summary{}, err
	}
	return found.install(r.DataDir, id, ring, "restored from a backup of "+found.summary.AsOf.Format(time.RFC3339))
}

func checkEmpty(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if name := entry.Name(); name != draftDir && name != "lost+found" {
			return fmt.Errorf("cannot restore into %s: it holds %s; move the directory away, or choose another --data-dir", dir, name)
		}
	}
	return err
}

// Recover starts from the server's own snapshot and log, which it keeps aside.
func (r Recovery) Recover() (Summary, error) {
	if _, err := os.Stat(r.DataDir); err != nil {
		return Summary{}, fmt.Errorf("cannot find the server: %w; pass its --data-dir", err)
	}
	unlock, err := durable.LockDir(r.DataDir)
	if errors.Is(err, durable.ErrLocked) {
		return Summary{}, fmt.Errorf("cannot recover the server in %s while it runs; stop it first", r.DataDir)
	}
	if err != nil {
		return Summary{}, err
	}
	defer unlock()
	if err := finishRecovery(r.DataDir); err != nil {
		return Summary{}, err
	}
	store, tail, err := raftstore.Replay(r.DataDir)
	if err != nil {
		return Summary{}, err
	}
	found, err := newSalvage(store, tail.Written)
	if err != nil {
		return Summary{}, fmt.Errorf("cannot recover from the log in %s: %w; use another server, or a backup", r.DataDir, err)
	}
	found.summary.Term, found.summary.Index = tail.Term, tail.Index
	membership, _ := readMembership(r.DataDir) // It is about to be replaced, and only suggests a name.
	ring, ringErr := found.readKeyring(filepath.Join(r.DataDir, keyringFile))
	id, idErr := recoveredID(cmp.Or(r.Name, cluster.NameOf(membership.GetId())))
	if err := cmp.Or(ringErr, idErr); err != nil || r.DryRun {
		return found.summary, err
	}
	return found.install(r.DataDir, id, ring, fmt.Sprintf("recovered from the log of server %s", cluster.NameOf(id)))
}

func recoveredID(name string) (string, error) {
	name = cmp.Or(name, hostName())
	if err := fleet.ValidateName(name); err != nil {
		return "", fmt.Errorf("cannot name the server: %w; pass another --name", err)
	}
	return cluster.NewID(name), nil
}

// readKeyring returns the content of a keyring's file, if it opens every key of the fleet.
func (v salvage) readKeyring(path string) ([]byte, error) {
	ring, err := keyring.Open(path)
	if err != nil {
		return nil, err
	}
	for purpose, keys := range map[string][]*wire.SigningKey{purposeCA: {v.settings.GetCa()}, purposeX509: v.settings.GetX509Keys(), purposeJWT: v.settings.GetJwtKeys()} {
		for _, key := range keys {
			if _, err := ring.Unseal(purpose, key.GetSealedBy(), key.GetSealed()); err != nil {
				return nil, fmt.Errorf("cannot use keyring %s: %w", path, err)
			}
		}
	}
	return os.ReadFile(path)
}

// install applies the Recover command, and makes the result the first snapshot of the server in dir.
func (v salvage) install(dir, id string, ring []byte, reason string) (Summary, error) {
	now, suffix := time.Now(), random.Text(6)
	token, hash := authz.NewToken("bh_")
	command := &wire.Recover{Reason: reason, Operator: &wire.Token{Hash: hash, Name: "recovery-" + suffix, Role: api.RoleOperator, CreatedUnixNano: now.UnixNano()}}
	batch := &wire.Batch{UnixNano: now.UnixNano(), Commands: []*wire.Command{{Kind: &wire.Command_Recover{Recover: command}}}}
	v.store.Read(func(s *state.State) { batch.Version = s.LogVersion() })
	results, err := v.store.Apply(v.summary.Index+1, batch)
	if err != nil {
		return Summary{}, err
	}
	if results[0].Err != nil {
		return Summary{}, results[0].Err
	}

	label := now.UTC().Format("20060102T150405Z") + "-" + suffix
	err = replaceFiles(dir, label, func(draft string) error {
		return errors.Join(
			raftstore.Seed(draft, raftstore.Member{ID: id}, v.store),
			writeMembership(draft, &wire.Membership{Id: id, Ca: v.settings.GetCa(), HasLog: true}),
			durable.WriteFile(filepath.Join(draft, keyringFile), ring, 0o600),
			durable.WriteFile(filepath.Join(draft, caFile), pki.EncodeCertificate(v.settings.GetCa().GetCertificate()), 0o644),
			durable.WriteFile(filepath.Join(draft, tokenFile), []byte(token+"\n"), 0o600),
		)
	})
	v.summary.TokenFile = filepath.Join(dir, tokenFile)
	if _, err := os.Stat(filepath.Join(dir, asidePrefix+label)); err == nil {
		v.summary.OldFiles = filepath.Join(dir, asidePrefix+label)
	}
	return v.summary, err
}
