package egress

import (
	"errors"
	"net"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/bulkhead-fleet/bulkhead/internal/policy"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/gate"
)

const (
	// Queries beyond this rate, each second, wait in the kernel's buffer or are lost.
	queryRate, queryBurst = 200, 500
	maxQueryBytes         = 1232
	maxDNSConnections     = 16
	dnsIdleTime           = 10 * time.Second
	// answerSeconds is how long a guest may keep an answer. Nothing goes wrong if it does for longer.
	answerSeconds = 60
)

var errNotGranted = errors.New("no destination that the pool was granted has this host")

// serveDNS does without dns.Server, which would start a goroutine for every datagram that a guest sends.
func (s *session) serveDNS() error {
	datagrams, err := s.gate.ListenPacket()
	if err != nil {
		return err
	}
	s.untilEnd(datagrams, func() { s.answerDatagrams(datagrams) })

	listener, err := s.gate.Listen(gate.DNSAddr)
	if err != nil {
		return err
	}
	slots := make(chan struct{}, maxDNSConnections)
	s.accept(listener, func(conn *net.TCPConn) {
		select {
		case slots <- struct{}{}:
			s.untilEnd(conn, func() {
				s.answerStream(conn)
				<-slots
			})
		default:
			reset(conn)
			s.recorder.record(Refusal{Rule: RuleLimit, Protocol: "dns", Message: "the session has too many DNS connections open"})
		}
	})
	return nil
}

func (s *session) answerDatagrams(conn *net.UDPConn) {
	query := make([]byte, maxQueryBytes)
	for {
		n, from, err := conn.ReadFromUDPAddrPort(query)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if reply := s.answer(query[:n], dns.MinMsgSize); reply != nil {
			_, _ = conn.WriteToUDPAddrPort(reply, from)
		}
	}
}

func (s *session) answerStream(conn *net.TCPConn) {
	stream, query := dns.Conn{Conn: conn}, make([]byte, maxQueryBytes)
	for conn.SetDeadline(time.Now().Add(dnsIdleTime)) == nil {
		n, err := stream.Read(query)
		if err != nil {
			break
		}
		reply := s.answer(query[:n], dns.MaxMsgSize)
		if reply == nil {
			break
		}
		if _, err := stream.Write(reply); err != nil {
			break
		}
	}
	// Answers that the guest does not read must not stay in the kernel.
	if unsent(conn) {
		reset(conn)
	}
}

// answer returns nil for what is not a query.
func (s *session) answer(packet []byte, maxBytes int) []byte {
	if !s.queries.Allow() {
		s.recorder.record(Refusal{Rule: RuleLimit, Protocol: "dns", Message: "the session sends queries too fast; they are delayed, or lost"})
		if s.queries.Wait(s.lifetime) != nil {
			return nil
		}
	}
	var query, reply dns.Msg
	if query.Unpack(packet) != nil || query.Response {
		s.recorder.record(Refusal{Rule: RuleProtocol, Protocol: "dns", Message: "it is not a DNS query"})
		return nil
	}
	reply.SetReply(&query)
	reply.Authoritative, reply.RecursionAvailable = true, true
	if query.Opcode != dns.OpcodeQuery || len(query.Question) != 1 || query.Question[0].Qclass != dns.ClassINET {
		s.recorder.record(Refusal{Rule: RuleProtocol, Protocol: "dns", Message: "it is not one question about an internet name"})
		reply.Rcode = dns.RcodeRefused
	} else {
		reply.Answer, reply.Rcode = s.lookUp(query.Question[0])
	}
	reply.Truncate(maxBytes)
	packet, _ = reply.Pack()
	return packet
}

func (s *session) lookUp(question dns.Question) (answer []dns.RR, code int) {
	refuse := func(rule string, why error, code int) ([]dns.RR, int) {
		s.recorder.record(Refusal{
			Rule: rule, Protocol: "dns", Host: strings.TrimSuffix(question.Name, "."), Query: dns.Type(question.Qtype).String(), Message: why.Error(),
		})
		return nil, code
	}
	name, err := policy.NormalizeHost(question.Name)
	covering := s.granted().covering(name)
	if err != nil || len(covering) == 0 || covering[0].wildcard() {
		s.recorder.observer.LookedUp(question.Name)
	}
	if err != nil || len(covering) == 0 {
		return refuse(RuleHost, errNotGranted, dns.RcodeNameError)
	}
	if question.Qtype != dns.TypeA {
		return nil, dns.RcodeSuccess
	}
	switch address, err := s.resolve(name); {
	case errors.Is(err, errNotGranted):
		return refuse(RuleHost, err, dns.RcodeNameError)
	case errors.Is(err, errTooManyNames):
		return refuse(RuleLimit, err, dns.RcodeServerFailure)
	case err != nil:
		return refuse(RuleNode, err, dns.RcodeServerFailure)
	default:
		s.recorder.trail.resolved(name)
		header := dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: answerSeconds}
		return []dns.RR{&dns.A{Hdr: header, A: address.AsSlice()}}, dns.RcodeSuccess
	}
}
