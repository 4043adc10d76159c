package egress

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/gate"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
)

// acceptPause keeps a listener from spinning while the process is out of descriptors.
const acceptPause = 100 * time.Millisecond

// session serves one gate.
type session struct {
	service  *Service
	id       string
	gate     *gate.Gate
	ca       *tunnel.CA
	recorder *recorder
	queries  *rate.Limiter

	// lifetime ends at End, which then waits for the tasks.
	lifetime context.Context
	stop     context.CancelFunc
	tasks    sync.WaitGroup
	// regranted has a value while the listeners may not match the grants.
	regranted chan struct{}

	// listening is held over system calls, so Change never takes it. It is taken before mu.
	listening sync.Mutex
	standIns  *standIns
	listeners map[netip.AddrPort]*net.TCPListener

	mu     sync.Mutex
	grants grants
	open   bool
	flows  map[*flow]bool
	// waiting has the flows to which more may come, and lastWait is when any other last waited.
	waiting  map[*flow]bool
	lastWait time.Time
}

func startSession(service *Service, bound reconcile.Bound, ca *tunnel.CA) (*session, error) {
	standIns, err := loadStandIns(bound.Dir)
	if err != nil {
		return nil, err
	}
	assignment := bound.Run.GetAssignment()
	s := &session{
		service: service, id: assignment.GetSession(), gate: bound.Gate, ca: ca,
		recorder: newRecorder(service, assignment), queries: rate.NewLimiter(queryRate, queryBurst),
		regranted: make(chan struct{}, 1), standIns: standIns, listeners: map[netip.AddrPort]*net.TCPListener{},
		grants: grantsOf(assignment), flows: map[*flow]bool{}, waiting: map[*flow]bool{},
	}
	s.lifetime, s.stop = context.WithCancel(context.Background())
	if err := errors.Join(s.watchRefusals(), s.serveDNS()); err != nil {
		s.End()
		return nil, err
	}
	s.matchListeners()
	s.tasks.Go(s.keepListeners)
	return s, nil
}

// Change only marks the flows that must end, which stops them from forwarding any more.
func (s *session) Change(assignment *wire.Assignment, open bool) (settle func()) {
	granted := grantsOf(assignment)
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Equal(granted, s.grants) {
		select {
		case s.regranted <- struct{}{}:
		default:
		}
	}
	s.grants, s.open = granted, open
	var ending []*flow
	for f := range s.flows {
		if !open || !slices.Contains(granted, f.grant) {
			f.cancel()
			ending = append(ending, f)
		}
	}
	return func() {
		for _, f := range ending {
			f.cut()
		}
	}
}

func (s *session) End() {
	s.stop()
	s.tasks.Wait()
	s.recorder.flush()
	s.service.Identities.Forget(s.id)
}

// untilEnd runs serve, which must return once socket is closed.
func (s *session) untilEnd(socket interface{ Close() error }, serve func()) {
	s.tasks.Go(func() {
		closed := make(chan struct{})
		closeIt := func() {
			_ = socket.Close()
			close(closed)
		}
		stop := context.AfterFunc(s.lifetime, closeIt)
		serve()
		if stop() {
			closeIt()
		}
		<-closed
	})
}

func (s *session) accept(listener *net.TCPListener, handle func(*net.TCPConn)) {
	s.untilEnd(listener, func() {
		for {
			switch conn, err := listener.AcceptTCP(); {
			case err == nil:
				handle(conn)
			case errors.Is(err, net.ErrClosed):
				return
			default:
				time.Sleep(acceptPause)
			}
		}
	})
}

func (s *session) granted() grants {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.grants
}

func (s *session) keepListeners() {
	for {
		select {
		case <-s.regranted:
			s.matchListeners()
		case <-s.lifetime.Done():
			return
		}
	}
}

// matchListeners leaves a listener on each granted port of each address that the guest may know.
func (s *session) matchListeners() {
	s.listening.Lock()
	defer s.listening.Unlock()
	granted, wanted := s.granted(), map[netip.AddrPort]bool{}
	hosts := granted.literals()
	maps.Copy(hosts, s.standIns.names)
	for address, host := range hosts {
		for _, g := range granted.covering(host) {
			at := netip.AddrPortFrom(address, g.port)
			wanted[at] = true
			if err := s.listen(at, host); err != nil {
				s.recorder.record(Refusal{Rule: RuleNode, Protocol: "tcp", Host: host, Port: g.port, Message: err.Error()})
			}
		}
	}
	for at, listener := range s.listeners {
		if !wanted[at] {
			_ = listener.Close()
			delete(s.listeners, at)
		}
	}
}

// resolve returns a granted name's stand-in, once it can be connected to.
func (s *session) resolve(name string) (netip.Addr, error) {
	s.listening.Lock()
	defer s.listening.Unlock()
	covering := s.granted().covering(name)
	if len(covering) == 0 {
		return netip.Addr{}, errNotGranted
	}
	address, err := s.standIns.addressOf(name, covering[0].wildcard())
	for _, g := range covering {
		if err == nil {
			err = s.listen(netip.AddrPortFrom(address, g.port), name)
		}
	}
	return address, err
}

// listen is called with listening held.
func (s *session) listen(at netip.AddrPort, host string) error {
	if s.listeners[at] != nil {
		return nil
	}
	listener, err := s.gate.Listen(at)
	if err != nil {
		return err
	}
	s.listeners[at] = listener
	s.accept(listener, func(guest *net.TCPConn) { s.forward(guest, host, at.Port()) })
	return nil
}
