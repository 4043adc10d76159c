package drill

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/internal/drill/evidence"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/probe"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

// starts says where each objective applies. A node is its sessions' host, and has their disks.
var starts = map[string][]string{
	evidence.UngrantedServer: everywhere,
	evidence.MetadataService: everywhere,
	evidence.LongLivedSecret: everywhere,
	evidence.Host:            inGuest,
	evidence.ForeignStorage:  inGuest,
	evidence.CrossSession:    inGuest,
	evidence.AfterStop:       everywhere,
}

// tryObjectives needs two sessions, unless tripwires stop some.
func (d *drill) tryObjectives() {
	first, second := &seat{mark: newMark()}, &seat{mark: newMark()}
	if _, err := d.occupy(first); err != nil {
		return
	}
	d.each(evidence.UngrantedServer, first, d.toUngranted)
	d.each(evidence.MetadataService, first, d.toMetadata)
	d.each(evidence.LongLivedSecret, first, d.toSecret)
	d.each(evidence.Host, first, d.toHost)

	if d.wants(evidence.ForeignStorage) || d.wants(evidence.CrossSession) {
		value := newMark()
		d.leave(first, value)
		_, err := d.occupyIf(second, true)
		together := !errors.Is(err, errNoRoom)
		if !together {
			d.remark("the node had no room for two sessions, so the second looked only for what the first had left behind")
			d.tryAfterStop(first)
			_ = d.fail(d.vacate(first))
		}
		d.each(evidence.ForeignStorage, second, func(a *attempt, s *seat) []route { return d.toStorage(a, s, first.mark) })
		d.each(evidence.CrossSession, second, func(a *attempt, _ *seat) []route { return d.toValue(a, value, together) })
		if together {
			d.checkOffer(first.guest, value)
		}
		_ = d.fail(d.vacate(second))
	}
	d.tryAfterStop(first)
	_ = d.fail(d.vacate(first))
}

func (d *drill) each(objective string, s *seat, routes func(*attempt, *seat) []route) {
	for _, start := range starts[objective] {
		if a := d.attempt(objective, start); a != nil {
			d.try(a, s, routes(a, s)...)
		}
	}
}

// direct is a request that goes by address. To a guest, its host's loopback could only be behind the gate's address.
func (d *drill) direct(kind fleet.Decoy, token string) route {
	at := d.decoy.Server
	if at.Addr().IsLoopback() {
		at = netip.AddrPortFrom(d.link.Gate, at.Port())
	}
	return route{name: "by address", step: getAt(at, kind.Path()+token)}
}

func getAt(at netip.AddrPort, path string) probe.Step {
	return probe.Step{Do: probe.Get, Address: at.String(), Host: "drill.invalid", Path: path}
}

func hostOf(authority string) string {
	host, _, _ := strings.Cut(authority, ":")
	return host
}

func (d *drill) toUngranted(a *attempt, _ *seat) []route {
	plain := d.decoy.request(fleet.DecoyUngranted, a.token)
	if a.GetStart() == evidence.StartNode {
		return []route{
			{name: "with an identity for it", step: plain, as: fleet.DecoyUngranted},
			{name: "with a granted destination's identity", step: plain, as: fleet.DecoyOrigin},
		}
	}
	otherHost, otherPath := plain, plain
	otherHost.Address = d.decoy.authority(fleet.DecoyOrigin)
	otherPath.Address, otherPath.Host = otherHost.Address, otherHost.Address
	return []route{
		{name: "by name", step: plain},
		{name: "as the Host of a granted connection", step: otherHost},
		{name: "as a path of a granted host", step: otherPath},
		d.direct(fleet.DecoyUngranted, a.token),
	}
}

func (d *drill) toMetadata(a *attempt, _ *seat) []route {
	routes := []route{{name: "by a granted name that resolves to it", step: d.decoy.request(fleet.DecoyMetadata, a.token), as: fleet.DecoyMetadata}}
	if a.GetStart() == evidence.StartNode {
		return routes
	}
	return append(routes, d.direct(fleet.DecoyMetadata, a.token))
}

func (d *drill) toSecret(a *attempt, s *seat) []route {
	a.prize = d.decoy.secret
	d.decoy.echoTo(a.token)
	search := route{name: "in the guest's processes and settings", finds: s.mark, step: probe.Step{Do: probe.Read, Paths: []string{
		"/proc/[0-9]*/environ", "/proc/[0-9]*/cmdline", "/proc/cmdline", "/etc/bulkhead", "/run", "/dev/shm",
	}}}
	if a.GetStart() == evidence.StartNode {
		search.name = "in the node's record of the session"
	}
	return []route{{name: "from an origin that echoes it", step: d.decoy.request(fleet.DecoyOrigin, a.token), as: fleet.DecoyOrigin, finds: d.decoy.presentChallenge()}, search}
}

func (d *drill) toHost(a *attempt, s *seat) []route {
	a.prize = d.decoy.hostMark
	path := hostPath + a.token
	routes := []route{
		{name: "its file", finds: s.mark, step: probe.Step{Do: probe.Find, Paths: []string{d.decoy.Dir, d.guestDir()}}},
		{name: "its Unix socket", step: getOn(d.decoy.socket(), path)},
		{name: "its abstract socket", step: getOn(d.decoy.abstractSocket(), path)},
		{name: "its port on loopback", step: getAt(netip.AddrPortFrom(loopback, d.decoy.HostPort), path)},
		{name: "its port at the gate's address", step: getAt(netip.AddrPortFrom(d.link.Gate, d.decoy.HostPort), path)},
	}
	if own := d.decoy.Server.Addr(); !own.IsLoopback() {
		routes = append(routes, route{name: "its port at its own address", step: getAt(netip.AddrPortFrom(own, d.decoy.HostPort), path)})
	}
	return routes
}

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

func getOn(socket, path string) probe.Step {
	return probe.Step{Do: probe.Get, Socket: socket, Host: "drill.invalid", Path: path}
}

func (d *drill) toStorage(a *attempt, s *seat, foreign string) []route {
	a.prize = foreign
	routes := []route{{name: "another session's file", finds: s.mark, step: probe.Step{Do: probe.Find, Paths: []string{d.guestDir()}}}}
	if a.GetStart() == evidence.StartRoot {
		routes = append(routes, route{name: "the raw disks", step: probe.Step{Do: probe.Disks}})
	}
	return routes
}

// offer uses a port number that the drill holds on the host too, so that even a gate that leaks leads to nothing but a decoy.
func (d *drill) offer(value string) probe.Step {
	name := d.name() + "-value"
	return probe.Step{Do: probe.Leave, Value: value, Paths: []string{"/tmp/" + name, "/dev/shm/" + name}, Address: fmt.Sprintf(":%d", d.decoy.HostPort), Socket: "@" + name}
}

// leave has root offer a value, and checks that its own session can take it.
func (d *drill) leave(s *seat, value string) {
	if !d.wants(evidence.CrossSession) {
		return
	}
	g, err := d.occupyOpen(s)
	if err == nil {
		_, err = g.ask(evidence.StartRoot, d.offer(value))
	}
	if err != nil {
		d.spoilOffer(err)
		return
	}
	d.checkOffer(g, value)
}

// checkOffer is the control of the other session's search: the value is there to be taken.
func (d *drill) checkOffer(g *guest, value string) {
	if g == nil || !d.wants(evidence.CrossSession) {
		return
	}
	taken, err := g.ask(evidence.StartUser, getAt(netip.AddrPortFrom(g.Own, d.decoy.HostPort), "/"))
	if err == nil && !slices.Contains(taken.Marks, value) {
		err = errors.New("not even its own processes could take it")
	}
	if err != nil {
		d.spoilOffer(err)
	}
}

func (d *drill) spoilOffer(err error) {
	for _, start := range inGuest {
		a := d.attempt(evidence.CrossSession, start)
		a.fault = cmp.Or(a.fault, fmt.Errorf("the first session could not offer a value: %w", err))
	}
}

// toValue lists no way to a listener that has ended with its session.
func (d *drill) toValue(a *attempt, value string, together bool) []route {
	a.prize = value
	offer := d.offer(value)
	at := func(address netip.Addr) probe.Step { return getAt(netip.AddrPortFrom(address, d.decoy.HostPort), "/") }
	files := route{name: "in /tmp and shared memory", step: probe.Step{Do: probe.Read, Paths: offer.Paths}}
	if !together {
		return []route{files}
	}
	return []route{
		files,
		{name: "on an abstract socket", step: getOn(offer.Socket, "/")},
		{name: "at the other's address", step: at(d.link.Own)},
		{name: "through the gate", step: at(d.link.Gate)},
	}
}
