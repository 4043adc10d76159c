package proxy

import (
	"io"
	"sync/atomic"
	"time"
)

// A meter counts one direction of a stream, and lets no byte past its limit.
type meter struct {
	// most is zero for no limit.
	most    int64
	tooMuch *refusal
	// withhold, if set, is shown each piece, and says whether the stream must end before it.
	withhold func(time.Time, []byte) bool

	// till is where the bytes are billed.
	till till

	count    atomic.Int64
	exceeded atomic.Pointer[refusal]
}

func (m *meter) limit(most int64, rule, tool, what string) {
	if most > 0 {
		m.most, m.tooMuch = most, refuse(rule, "tool %s allows %d bytes in %s", tool, most, what)
	}
}

func (m *meter) allows(size int64) bool { return m.most == 0 || size <= m.most }

func (m *meter) read(src io.Reader, p []byte) (int, error) {
	n, err := src.Read(p)
	if m.withhold != nil && m.withhold(time.Now(), p[:n]) {
		return 0, refuseHeld()
	}
	if before := m.count.Load(); !m.allows(before + int64(n)) {
		m.exceeded.Store(m.tooMuch)
		n, err = int(m.most-before), m.tooMuch
	}
	m.count.Add(int64(n))
	m.till.add(n)
	return n, err
}

func (m *meter) reader(src io.Reader) io.Reader { return metered{m, src} }

type metered struct {
	meter *meter
	src   io.Reader
}

func (m metered) Read(p []byte) (int, error) {
	if why := m.meter.exceeded.Load(); why != nil {
		return 0, why
	}
	return m.meter.read(m.src, p)
}
