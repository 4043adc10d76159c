// Package local keeps the holds that root places on one host, without the servers.
//
// The command that places a hold and the agent that must keep to it are separate processes, and either
// may die or be stopped at any point. So they share no lock that the command must take: each hold is a
// file of its own, and a fence keeps the agent from thawing on an old reading of those files.
package local

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

const holdSuffix = ".hold"

// Host is the scope of a hold on everything. It has no name, since a host may join again under another.
var Host = fleet.Scope{Kind: api.ScopeNode}

// Store is where one node's holds are.
type Store struct {
	// DataDir has those that are durable.
	DataDir string
	// RunDir is in memory, and has the fence and the holds that the disk has not taken. Nodes share it,
	// so the names of these files begin with Name.
	RunDir, Name string
}

// Hold is one local hold.
type Hold struct {
	*pb.Hold
	// Durable is false for a hold that a reboot would lose.
	Durable bool
}

// Covers reports whether a hold on scope covers a session.
func Covers(scope fleet.Scope, session, pool string) bool {
	scopes := fleet.ScopesOver(session, pool, Host.Name)
	return slices.Contains(scopes[:], scope)
}

// shelf is one of the two places for holds.
type shelf struct {
	dir, prefix string
	durable     bool
}

func (s Store) disk() shelf   { return shelf{s.DataDir, "", true} }
func (s Store) memory() shelf { return shelf{s.RunDir, s.Name + ".", false} }

func (s shelf) path(id string) string { return filepath.Join(s.dir, s.prefix+id+holdSuffix) }

func (s shelf) load(id string) (Hold, error) {
	stored := &wire.LocalHold{}
	if err := record.Load(s.path(id), stored); err != nil {
		return Hold{}, err
	}
	if hold := stored.GetHold(); hold.GetId() != id || hold.GetScope().GetKind() == "" {
		return Hold{}, fmt.Errorf("cannot read %s: it is not the hold that its name says", s.path(id))
	}
	return Hold{stored.GetHold(), s.durable}, nil
}

// keep returns the standing hold, if this one repeats it.
func (s shelf) keep(hold *pb.Hold) (Hold, error) {
	if standing, err := s.load(hold.GetId()); err == nil {
		return standing, nil
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return Hold{}, err
	}
	return Hold{hold, s.durable}, record.Save(s.path(hold.GetId()), &wire.LocalHold{Version: record.Version, Hold: hold})
}

// readInto takes whatever it cannot read for a hold on the whole host.
func (s shelf) readInto(holds map[string]Hold) {
	unreadable := func(id string, err error) {
		holds[id] = Hold{&pb.Hold{Id: id, Scope: Host.Proto(), Action: api.ActionPause, Kind: api.HoldLocal, Who: "root", Reason: strings.ToValidUTF8(err.Error(), "?")}, s.durable}
	}
	entries, err := os.ReadDir(s.dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		unreadable("unreadable", err)
	}
	for _, entry := range entries {
		name, ours := strings.CutPrefix(entry.Name(), s.prefix)
		id, isHold := strings.CutSuffix(name, holdSuffix)
		if !ours || !isHold {
			continue
		}
		if hold, err := s.load(id); err == nil {
			holds[id] = hold
		} else if !errors.Is(err, fs.ErrNotExist) {
			unreadable(id, err)
		}
	}
}

// List returns the holds, oldest first.
func (s Store) List() []Hold {
	holds := map[string]Hold{}
	// In the order in which Place moves a hold, so that one on its way is not missed.
	s.memory().readInto(holds)
	s.disk().readInto(holds)
	return slices.SortedFunc(maps.Values(holds), func(a, b Hold) int {
		return cmp.Or(a.GetCreatedAt().AsTime().Compare(b.GetCreatedAt().AsTime()), cmp.Compare(a.GetId(), b.GetId()))
	})
}

// Placed is what became of a new hold.
type Placed struct {
	Hold
	// DiskError is why the hold is not durable.
	DiskError error
	// KilledAgent is the id of the agent's process, if that was stuck in a thaw.
	KilledAgent int
}

// Place records a hold, and calls freeze before it touches the disk. Once it has returned nil, the
// agent thaws and starts nothing that the hold covers. It may have thawed something since freeze was
// called, so the caller must freeze again.
func (s Store) Place(ctx context.Context, scope fleet.Scope, who, reason string, freeze func()) (placed Placed, err error) {
	// With this id a repeat finds the standing hold, and needs no search of the disk to do so.
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", []string{s.Name, scope.Kind, scope.Name, who, reason}))
	hold := &pb.Hold{
		Id: fmt.Sprintf("local-%x", sum[:6]), Scope: scope.Proto(), Action: api.ActionPause, Kind: api.HoldLocal,
		Who: who, Reason: reason, CreatedAt: timestamppb.Now(),
	}
	inMemory, memoryErr := s.memory().keep(hold)
	if memoryErr == nil {
		hold = inMemory.Hold
		_ = s.moveFence() // It is moved again below, where a failure counts.
	}
	freeze()

	switch placed.Hold, placed.DiskError = s.disk().keep(hold); {
	case placed.DiskError == nil:
		_ = durable.Remove(s.memory().path(hold.GetId())) // A second copy does no harm, and is lifted with the first.
	case memoryErr == nil:
		placed.Hold = inMemory
	default:
		return placed, fmt.Errorf("cannot record the hold on disk (%w) or in memory (%w)", placed.DiskError, memoryErr)
	}
	if err := s.moveFence(); err != nil {
		return placed, err
	}
	placed.KilledAgent, err = s.awaitThaw(ctx)
	return placed, err
}

// Lift removes the holds on exactly this scope. It thaws nothing, and needs no room on the disk.
func (s Store) Lift(scope fleet.Scope) (lifted []Hold, err error) {
	for _, hold := range s.List() {
		if fleet.ScopeOf(hold.GetScope()) != scope {
			continue
		}
		for _, from := range []shelf{s.memory(), s.disk()} {
			// Looking first lets a hold in memory be lifted while the disk is read-only.
			if _, err := os.Lstat(from.path(hold.GetId())); errors.Is(err, fs.ErrNotExist) {
				continue
			}
			if err := durable.Remove(from.path(hold.GetId())); err != nil {
				return lifted, err
			}
		}
		lifted = append(lifted, hold)
	}
	return lifted, nil
}
