package state

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"maps"
	"slices"

	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// maxRecordBytes keeps a corrupt length from becoming an allocation. The header holds the whole fleet.
const maxRecordBytes = 64 << 20

// Restore replaces the state with a snapshot's. If the snapshot is not whole, nothing changes.
func (st *Store) Restore(r io.Reader) error {
	d := decoder{state: newState()}
	if err := d.decode(&summingReader{bufio.NewReader(r), sha256.New()}); err != nil {
		return fmt.Errorf("cannot restore the snapshot: %w", err)
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	st.state = d.state
	st.announce(changes{nodes: slices.Collect(maps.Keys(st.nodeChanged)), holds: true, tokens: true})
	return nil
}

type summingReader struct {
	r   *bufio.Reader
	sum hash.Hash
}

func (s *summingReader) Read(p []byte) (int, error) {
	n, err := s.r.Read(p)
	s.sum.Write(p[:n])
	return n, err
}

func (s *summingReader) ReadByte() (byte, error) {
	var one [1]byte
	_, err := io.ReadFull(s, one[:])
	return one[0], err
}

type decoder struct {
	state *State
	pools []*fleet.Pool
	// account is the one that entries now go to.
	account *account
}

func (d *decoder) decode(r *summingReader) error {
	for number := 1; ; number++ {
		sum, record := r.sum.Sum(nil), &wire.SnapshotRecord{}
		err := protodelim.UnmarshalOptions{MaxSize: maxRecordBytes}.UnmarshalFrom(r, record)
		switch {
		case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
			return fmt.Errorf("it is cut short at record %d", number)
		case err != nil:
		case (number == 1) != (record.GetHeader() != nil):
			err = errors.New("the header must come first, and once")
		case record.GetChecksum() != nil:
			return d.finish(r, bytes.Equal(sum, record.GetChecksum()))
		default:
			err = d.add(record)
		}
		if err != nil {
			return fmt.Errorf("record %d: %w", number, err)
		}
	}
}

func (d *decoder) finish(r *summingReader, checksumMatches bool) error {
	if _, err := r.ReadByte(); !checksumMatches || !errors.Is(err, io.EOF) {
		return errors.New("it does not match its checksum")
	}
	slices.SortFunc(d.state.ended, func(a, b *Session) int { return cmp.Compare(a.endedSequence, b.endedSequence) })
	d.state.restartMeters()
	d.state.feed.index, d.state.changes = d.state.index, changes{}
	return nil
}

func (d *decoder) add(record *wire.SnapshotRecord) error {
	s := d.state
	switch kind := record.GetKind().(type) {
	case *wire.SnapshotRecord_Header:
		return d.addHeader(kind.Header)
	case *wire.SnapshotRecord_Token:
		s.tokens[string(kind.Token.GetHash())] = kind.Token
	case *wire.SnapshotRecord_JoinGrant:
		s.joinGrants[string(kind.JoinGrant.GetTokenHash())] = kind.JoinGrant
	case *wire.SnapshotRecord_Node:
		return d.addNode(kind.Node)
	case *wire.SnapshotRecord_Drain:
		s.drains[kind.Drain.GetNode()] = kind.Drain
	case *wire.SnapshotRecord_Release:
		s.releases = append(s.releases, kind.Release)
	case *wire.SnapshotRecord_Receipt:
		s.receipts.add(kind.Receipt)
	case *wire.SnapshotRecord_Recovery:
		s.recoveries[kind.Recovery.GetNode()] = kind.Recovery
	case *wire.SnapshotRecord_ServerGrant:
		s.serverGrants[string(kind.ServerGrant.GetTokenHash())] = kind.ServerGrant
	case *wire.SnapshotRecord_Gateway:
		s.gateways[kind.Gateway.GetName()] = kind.Gateway
	case *wire.SnapshotRecord_Drill:
		s.drills[kind.Drill.GetPool()] = kind.Drill
	case *wire.SnapshotRecord_PoolTrips:
		s.poolTrips[kind.PoolTrips.GetPool()] = kind.PoolTrips
	case *wire.SnapshotRecord_Supervision:
		s.keepSupervision(kind.Supervision)
	case *wire.SnapshotRecord_Artifact:
		s.artifacts.add(kind.Artifact)
	case *wire.SnapshotRecord_Secret:
		s.vault.put(kind.Secret)
	case *wire.SnapshotRecord_NomadStop:
		s.nomadStops.put(kind.NomadStop)
	case *wire.SnapshotRecord_AuditAnchor:
		s.anchors[kind.AuditAnchor.GetProducer()] = kind.AuditAnchor
	case *wire.SnapshotRecord_Pool:
		pool, err := fleet.CompilePool(kind.Pool)
		d.pools = append(d.pools, pool)
		return err
	case *wire.SnapshotRecord_CreateKey:
		s.addCreateKey(kind.CreateKey)
	case *wire.SnapshotRecord_Session:
		return d.addSession(kind.Session)
	case *wire.SnapshotRecord_Warm:
		return d.addWarm(kind.Warm)
	case *wire.SnapshotRecord_Ledger, *wire.SnapshotRecord_Account, *wire.SnapshotRecord_LedgerEntry:
		return d.addToLedger(record)
	case *wire.SnapshotRecord_Hold:
		s.keepHold(kind.Hold)
	default:
		return fmt.Errorf("this release does not know its kind; %w", ErrOtherRelease)
	}
	return nil
}

func (d *decoder) addHeader(header *wire.SnapshotHeader) error {
	if header.GetVersion() != snapshotVersion {
		return fmt.Errorf("it has version %d and this release reads %d; %w", header.GetVersion(), snapshotVersion, ErrOtherRelease)
	}
	compiled, err := fleet.Compile(header.GetFleet())
	if err != nil {
		return err
	}
	s := d.state
	s.index, s.sequence, s.cluster, s.fleetRevision = header.GetIndex(), header.GetSequence(), header.GetCluster(), header.GetFleetRevision()
	s.installFleet(compiled)
	return nil
}

func (d *decoder) addNode(r *wire.NodeRecord) error {
	node := &Node{
		Name: r.GetName(), KeyHash: r.GetKeyHash(), Grant: r.GetGrant(), Joined: r.GetJoinedUnixNano(),
		Offer: r.GetOffer(), Problem: r.GetProblem(), Revoked: r.GetRevoked(), changedIndex: r.GetChangedIndex(), changedAt: r.GetChangedUnixNano(),
		sessionsIndex: r.GetChangedIndex(), warmFailures: r.GetWarmFailures(),
	}
	d.state.addNode(node)
	if node.Offer.GetCapacity() == nil {
		return nil
	}
	return d.state.offerCapacity(node, node.Offer.GetCapacity(), r.GetClaimedBy())
}

func (d *decoder) pool(number uint32) *fleet.Pool {
	if number == 0 || int(number) > len(d.pools) {
		return nil
	}
	return d.pools[number-1]
}

func (d *decoder) addWarm(r *wire.WarmRecord) error {
	vm := &WarmVM{
		ID: r.GetId(), Pool: d.pool(r.GetPool()), Placement: r.GetPlacement().Decode(), Retired: r.GetRetired(),
		sequence: r.GetSequence(), created: r.GetCreatedUnixNano(), changedIndex: r.GetChangedIndex(),
	}
	if vm.Pool == nil {
		return fmt.Errorf("warm VM %s has no pool", vm.ID)
	}
	if err := d.state.placer.Restore(vm.Pool.WarmRequest(vm.ID), vm.Placement); err != nil {
		return err
	}
	d.state.addWarm(vm)
	return nil
}

func (d *decoder) addSession(r *wire.SessionRecord) error {
	session := &Session{
		ID: r.GetId(), Sequence: r.GetSequence(), Spec: r.GetSpec(), phase: r.GetPhase(), Placement: r.GetPlacement().Decode(),
		Termination: r.GetTermination(), Isolation: r.GetIsolation(), ExitCode: r.ExitCode, Reason: r.GetReason(), Evidence: r.GetEvidence(),
		created: r.GetCreatedUnixNano(), started: r.GetStartedUnixNano(), ended: r.GetEndedUnixNano(),
		endedSequence: r.GetEndedSequence(), changedIndex: r.GetChangedIndex(), trips: r.GetTrips(), meter: restoredMeter(r.GetMeter()), timeout: r.GetTimeout(),
		Pool: d.pool(r.GetPool()), parking: parking{wakes: r.GetWakes(), since: r.GetParkedUnixNano(), wakeSequence: r.GetWakeSequence()},
	}
	if session.onNode() {
		if session.Pool == nil {
			return fmt.Errorf("session %s has no pool", session.ID)
		}
		if err := d.state.placer.Restore(session.Pool.Request(session.ID, session.Spec), session.Placement); err != nil {
			return err
		}
	}
	d.state.addSession(session)
	return nil
}
