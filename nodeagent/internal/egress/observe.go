package egress

// Observer sees all that one guest does at its gate, before any limit on what is recorded. It may close
// the session, and what it was shown then goes no further.
type Observer interface {
	// LookedUp is given each name that is asked for, unless it is the exact host of a grant.
	LookedUp(name string)
	Refused(Refusal)
	// Sending is given the size of what is about to enter a tunnel.
	Sending(bytes int)
}

type unobserved struct{}

func (unobserved) LookedUp(string) {}
func (unobserved) Refused(Refusal) {}
func (unobserved) Sending(int)     {}

func (s *Service) observerOf(session string) Observer {
	if s.Observer == nil {
		return unobserved{}
	}
	return s.Observer(session)
}
