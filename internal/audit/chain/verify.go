package chain

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// What verification can find.
const (
	Edited    = "edited"
	Removed   = "removed"
	Reordered = "reordered"
	Cut       = "cut"
	// Rewritten is a chain that holds together, and is not the one that was anchored.
	Rewritten  = "rewritten"
	Unreadable = "unreadable"
	// Lost is a Cut of what was anchored before a restore or recovery, which are known to lose records.
	Lost = "lost"
)

// maxFindings bounds what is kept of a trail that is wrong throughout.
const maxFindings = 1000

// Finding is one thing that is wrong with the records from First to Last.
type Finding struct {
	Problem  string `json:"problem"`
	Producer string `json:"producer"`
	First    uint64 `json:"first,string"`
	Last     uint64 `json:"last,string"`
	Detail   string `json:"detail"`
}

// Report is the result of a verification.
type Report struct {
	// Intact is set if nothing was found, or only what a restore lost.
	Intact  bool   `json:"intact"`
	Chains  int    `json:"chains"`
	Records uint64 `json:"records,string"`
	// Unanchored records lead to no anchor, so nothing but their own hashes speaks for them. They come
	// after their chain's, or in a chain that ends before it.
	Unanchored uint64    `json:"unanchored,string"`
	Disowned   uint64    `json:"disowned,string"`
	Findings   []Finding `json:"findings"`
}

// Verifier checks chains against anchors, in one pass. Chains may be interleaved.
type Verifier struct {
	epoch  uint64
	chains map[string]*progress
	report Report
}

type progress struct {
	anchor *pb.AuditAnchor
	// head is the furthest record so far. Its hash is empty if that is not to be trusted.
	head Head
	// awaiting counts the records that the anchored one has yet to vouch for.
	awaiting uint64
	// gaps have been skipped. A record that turns up in one was moved, and not removed.
	gaps []gap
}

type gap struct{ first, last uint64 }

// NewVerifier trusts the manifest.
func NewVerifier(manifest *pb.AuditManifest) *Verifier {
	v := &Verifier{epoch: manifest.GetEpoch(), chains: map[string]*progress{}, report: Report{Intact: true, Findings: []Finding{}}}
	for _, anchor := range manifest.GetAnchors() {
		v.chains[anchor.GetProducer()] = &progress{anchor: anchor}
	}
	return v
}

func (v *Verifier) find(problem, producer string, first, last uint64, format string, args ...any) {
	v.report.Intact = v.report.Intact && problem == Lost
	if len(v.report.Findings) < maxFindings {
		v.report.Findings = append(v.report.Findings, Finding{problem, producer, first, last, fmt.Sprintf(format, args...)})
	}
}

// Read checks lines until r ends. The first has this number in the input of this name.
func (v *Verifier) Read(r io.Reader, name string, number int) error {
	lines := bufio.NewReaderSize(r, 2*maxLineBytes)
	for ; ; number++ {
		line, err := lines.ReadSlice('\n')
		for ; errors.Is(err, bufio.ErrBufferFull); line = []byte("?") {
			_, err = lines.ReadSlice('\n')
		}
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if len(line) > 0 {
			v.check(line, func() string { return fmt.Sprintf("line %d of %s", number, name) })
		}
		if err != nil {
			return nil
		}
	}
}

func (v *Verifier) check(line []byte, where func() string) {
	r, err := Parse(line)
	if err == nil && v.chains[r.Producer] == nil && WriterOf(r.Producer) == "" {
		err = errMalformed
	}
	if err != nil {
		if !bytes.HasSuffix(line, []byte("\n")) {
			err = errors.New("it is cut short")
		}
		v.find(Unreadable, "", 0, 0, "%s: %v", where(), err)
		return
	}
	if v.chains[r.Producer] == nil {
		v.chains[r.Producer] = &progress{}
	}
	p := v.chains[r.Producer]
	v.report.Records++
	if r.Disowned {
		v.report.Disowned++
	}
	switch anchored := p.anchor.GetSequence(); {
	case r.Sequence > anchored:
		v.report.Unanchored++
	case r.Sequence == anchored:
		p.awaiting = 0
	default:
		p.awaiting++
	}

	found := func(problem, detail string) {
		v.find(problem, r.Producer, r.Sequence, r.Sequence, "%s %s", where(), detail)
	}
	switch {
	case !r.Intact():
		found(Edited, "does not match its hash")
		r.Hash = ""
	case r.Sequence == p.head.Sequence+1 && p.head.Hash != "" && r.Previous != p.head.Hash:
		v.find(Edited, r.Producer, p.head.Sequence, p.head.Sequence, "it is not the record that %s follows", where())
	case r.Sequence == p.anchor.GetSequence() && r.Hash != p.anchor.GetHash():
		found(Rewritten, "is not the record that was anchored, so it or one before it was changed")
	}
	if r.Sequence <= p.head.Sequence {
		found(Reordered, fmt.Sprintf("comes after record %d", p.head.Sequence))
		p.fill(r.Sequence)
		return
	}
	// Retention takes only a beginning. A record that stands apart among those it gave up could be anyone's.
	if first := cmp.Or(p.head.Sequence, p.anchor.GetExpired()) + 1; first < r.Sequence && len(p.gaps) < maxFindings {
		p.gaps = append(p.gaps, gap{first, r.Sequence - 1})
	}
	p.head = r.Head
}

func (p *progress) fill(sequence uint64) {
	at := slices.IndexFunc(p.gaps, func(g gap) bool { return g.first <= sequence && sequence <= g.last })
	if at < 0 || len(p.gaps) > maxFindings {
		return
	}
	halves := []gap{{p.gaps[at].first, sequence - 1}, {sequence + 1, p.gaps[at].last}}
	p.gaps = slices.Replace(p.gaps, at, at+1, slices.DeleteFunc(halves, func(g gap) bool { return g.first > g.last })...)
}

// Finish reports, once everything has been read.
func (v *Verifier) Finish() Report {
	for _, producer := range slices.Sorted(maps.Keys(v.chains)) {
		p := v.chains[producer]
		v.report.Unanchored += p.awaiting
		for _, gap := range p.gaps {
			v.find(Removed, producer, gap.first, gap.last, "the chain goes on without them, and retention does not explain that")
		}
		switch reached, anchored := max(p.head.Sequence, p.anchor.GetExpired()), p.anchor.GetSequence(); {
		case reached >= anchored:
		case p.anchor.GetEpoch() < v.epoch:
			v.find(Lost, producer, reached+1, anchored, "they were anchored before the fleet was restored or recovered")
		default:
			v.find(Cut, producer, reached+1, anchored, "the chain ends before its last anchor")
		}
	}
	v.report.Chains = len(v.chains)
	return v.report
}
