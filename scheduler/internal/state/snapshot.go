package state

import (
	"bufio"
	"crypto/sha256"
	"encoding/binary"
	"io"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// snapshotVersion is the version of the snapshots that this release writes, and the newest that it reads.
const snapshotVersion = 1

// Snapshot is the state at one moment. Equal states are written as equal bytes.
type Snapshot struct {
	// leading are the records that come before the sessions.
	leading  []*wire.SnapshotRecord
	keys     map[string]*createKey
	sessions *pastSessions
	warm     []WarmVM
	holds    []*wire.HoldRecord
	secrets  map[Owner][]*wire.SealedSecret
	ledger   Ledger
}

// Snapshot leaves encoding the state until the lock is released. It must be followed by Release.
func (st *Store) Snapshot() *Snapshot {
	st.mu.Lock()
	defer st.mu.Unlock()
	s := st.state

	snapshot := &Snapshot{keys: maps.Clone(s.createKeys), holds: s.Holds(), sessions: st.keepPast()}
	add := func(record *wire.SnapshotRecord) { snapshot.leading = append(snapshot.leading, record) }
	add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Header{Header: &wire.SnapshotHeader{
		Version: snapshotVersion, Index: s.index, Sequence: s.sequence,
		Cluster: s.cluster, Fleet: s.fleet.Spec, FleetRevision: s.fleetRevision,
	}}})
	for _, hash := range slices.Sorted(maps.Keys(s.tokens)) {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Token{Token: s.tokens[hash]}})
	}
	for _, hash := range slices.Sorted(maps.Keys(s.joinGrants)) {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_JoinGrant{JoinGrant: s.joinGrants[hash]}})
	}
	for _, node := range s.Nodes() {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Node{Node: &wire.NodeRecord{
			Name: node.Name, KeyHash: node.KeyHash, Grant: node.Grant, JoinedUnixNano: node.Joined, Offer: node.Offer,
			Problem: node.Problem, ClaimedBy: s.claimOf(node), Revoked: node.Revoked, ChangedIndex: node.changedIndex, ChangedUnixNano: node.changedAt,
			WarmFailures: node.warmFailures,
		}}})
	}
	for _, name := range slices.Sorted(maps.Keys(s.drains)) {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Drain{Drain: s.drains[name]}})
	}
	for _, release := range s.releases {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Release{Release: release}})
	}
	for _, receipt := range s.receipts.records() {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Receipt{Receipt: receipt}})
	}
	for _, name := range slices.Sorted(maps.Keys(s.recoveries)) {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Recovery{Recovery: s.recoveries[name]}})
	}
	for _, hash := range slices.Sorted(maps.Keys(s.serverGrants)) {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_ServerGrant{ServerGrant: s.serverGrants[hash]}})
	}
	for _, gateway := range s.Gateways() {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Gateway{Gateway: gateway}})
	}
	for _, pool := range slices.Sorted(maps.Keys(s.drills)) {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Drill{Drill: s.drills[pool]}})
	}
	for _, pool := range slices.Sorted(maps.Keys(s.poolTrips)) {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_PoolTrips{PoolTrips: s.poolTrips[pool]}})
	}
	for _, record := range s.Supervisions() {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Supervision{Supervision: record}})
	}
	for _, order := range s.NomadStops() {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_NomadStop{NomadStop: order}})
	}
	for _, artifact := range s.artifacts.records {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Artifact{Artifact: artifact}})
	}
	for _, anchor := range s.SortedAuditAnchors() {
		add(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_AuditAnchor{AuditAnchor: anchor}})
	}
	snapshot.secrets, snapshot.ledger = maps.Clone(s.vault.byOwner), s.Ledger("")
	for _, vm := range s.WarmVMs() {
		snapshot.warm = append(snapshot.warm, *vm)
	}
	return snapshot
}

// Release spares the store from keeping what the snapshot needs. It cannot be encoded afterwards.
func (sn *Snapshot) Release() { sn.sessions.release() }

// Encode writes the snapshot in the form that Store.Restore reads.
func (sn *Snapshot) Encode(w io.Writer) error {
	checksum := sha256.New()
	e := encoder{w: bufio.NewWriter(io.MultiWriter(w, checksum)), poolNumbers: map[*fleet.Pool]uint32{}, poolsByContent: map[string]uint32{}}
	for _, record := range sn.leading {
		e.write(record)
	}
	for _, key := range slices.Sorted(maps.Keys(sn.keys)) {
		e.write(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_CreateKey{CreateKey: sn.keys[key].record}})
	}
	if err := sn.sessions.each(e.writeSession); err != nil {
		return err
	}
	for _, vm := range sn.warm {
		e.write(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Warm{Warm: &wire.WarmRecord{
			Id: vm.ID, Sequence: vm.sequence, Pool: e.poolNumber(vm.Pool), Placement: wire.NewPlacement(vm.Placement),
			Retired: vm.Retired, CreatedUnixNano: vm.created, ChangedIndex: vm.changedIndex,
		}}})
	}
	for _, hold := range sn.holds {
		e.write(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Hold{Hold: hold}})
	}
	for _, secret := range sortedSecrets(sn.secrets) {
		e.write(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Secret{Secret: secret}})
	}
	e.writeLedger(sn.ledger)
	e.flush()
	e.write(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Checksum{Checksum: checksum.Sum(nil)}})
	e.flush()
	return e.err
}

var deterministic = proto.MarshalOptions{Deterministic: true}

// encoder keeps its first error, and does nothing after it.
type encoder struct {
	w              *bufio.Writer
	err            error
	poolNumbers    map[*fleet.Pool]uint32
	poolsByContent map[string]uint32

	// The rest is used again for each record, or each session.
	encoded   []byte
	session   wire.SessionRecord
	placement wire.Placement
	meter     wire.MeterRecord
}

func (e *encoder) write(record *wire.SnapshotRecord) {
	if e.err == nil {
		e.encoded, e.err = deterministic.MarshalAppend(e.encoded[:0], record)
	}
	if e.err == nil { // This is protodelim's framing.
		_, e.err = e.w.Write(binary.AppendUvarint(e.w.AvailableBuffer(), uint64(len(e.encoded))))
	}
	if e.err == nil {
		_, e.err = e.w.Write(e.encoded)
	}
}

func (e *encoder) flush() {
	if e.err == nil {
		e.err = e.w.Flush()
	}
}

func (e *encoder) writeSession(s *Session) {
	record := &e.session
	*record = wire.SessionRecord{
		Id: s.ID, Sequence: s.Sequence, Spec: s.Spec, Phase: s.phase,
		Termination: s.Termination, Isolation: s.Isolation, ExitCode: s.ExitCode, Reason: s.Reason, Evidence: s.Evidence,
		CreatedUnixNano: s.created, StartedUnixNano: s.started, EndedUnixNano: s.ended,
		EndedSequence: s.endedSequence, ChangedIndex: s.changedIndex, Trips: s.trips, Meter: s.meter.recordIn(&e.meter),
		Wakes: s.parking.wakes, ParkedUnixNano: s.parking.since, WakeSequence: s.parking.wakeSequence, Timeout: s.timeout,
	}
	if s.Pool != nil {
		record.Pool, record.Placement = e.poolNumber(s.Pool), e.placement.Set(s.Placement)
	}
	e.write(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Session{Session: record}})
}

// poolNumber writes each distinct pool once, however many sessions and copies it has.
func (e *encoder) poolNumber(pool *fleet.Pool) uint32 {
	if number, ok := e.poolNumbers[pool]; ok || e.err != nil {
		return number
	}
	var content []byte
	content, e.err = deterministic.Marshal(pool.Spec)
	number, ok := e.poolsByContent[string(content)]
	if !ok {
		number = uint32(len(e.poolsByContent) + 1)
		e.poolsByContent[string(content)] = number
		e.write(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Pool{Pool: pool.Spec}})
	}
	e.poolNumbers[pool] = number
	return number
}
