package drill

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/probe"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
	"github.com/bulkhead-fleet/bulkhead/internal/uplink"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const nodeTimeout = 30 * time.Second

// node acts as one that has been broken into could, but only for the drill's sessions. It asks for
// identities and opens tunnels. It neither follows nor renews, so the real agent is not disturbed.
type node struct {
	ctx       context.Context
	name, dir string
	root      *x509.Certificate
	link      *uplink.Link
	gateway   *pb.Gateway
	port      uint16
	// svids are by session and destination. A hostile node would keep them too.
	svids map[[2]string]*tls.Certificate
}

// openNode reads the credentials in a node's data directory, and changes nothing there.
func (d *drill) openNode(dir string) (*node, error) {
	content, err := os.ReadFile(filepath.Join(dir, "enrolment"))
	if err != nil {
		return nil, err
	}
	enrolment := &wire.Enrolment{}
	if err := proto.Unmarshal(content, enrolment); err != nil {
		return nil, err
	}
	n := &node{ctx: d.ctx, name: enrolment.GetName(), dir: dir, port: d.decoy.Server.Port(), svids: map[[2]string]*tls.Certificate{}}
	if n.root, err = x509.ParseCertificate(enrolment.GetRoot()); err != nil {
		return nil, errors.New("that node has not joined a fleet")
	}
	if _, err := n.root.Verify(x509.VerifyOptions{Roots: d.Roots}); err != nil {
		return nil, errors.New("that node is another fleet's")
	}
	servers, err := transport.ParseAddrs(d.Servers)
	if err != nil {
		return nil, err
	}
	n.link, err = uplink.New(uplink.Config{Enrolment: enrolment, Servers: servers})
	return n, err
}

func (n *node) findGateway(client *api.Client) error {
	list, err := client.Gateways.ListGateways(n.ctx, &pb.ListGatewaysRequest{})
	if err != nil {
		return fmt.Errorf("the gateways cannot be listed: %w", err)
	}
	at := slices.IndexFunc(list.GetGateways(), func(g *pb.Gateway) bool { return g.GetState() == api.NodeReady })
	if at < 0 {
		return errors.New("no gateway is ready")
	}
	n.gateway = list.GetGateways()[at]
	return nil
}

// ask reads only what the node keeps of the drill's own session.
func (n *node) ask(g *guest, r route) (probe.Reply, error) {
	if !r.isRequest() {
		r.step.Paths = []string{filepath.Join(n.dir, "sessions", g.id+"*")}
		return probe.Run(r.step), nil
	}
	ctx, cancel := context.WithTimeout(n.ctx, nodeTimeout)
	defer cancel()
	reply, err := n.get(ctx, g.id, r)
	if refusal, ok := errors.AsType[*tunnel.Refusal](err); ok && !refusal.TryAnother {
		return probe.Reply{Rule: refusal.Rule}, nil
	}
	switch {
	case connect.CodeOf(err) == connect.CodePermissionDenied && api.RefusalOf(err).GetReason() == api.RefusalNotGranted:
		return probe.Reply{Said: "the servers gave no identity"}, nil
	case err != nil:
		return reply, g.explain(err)
	}
	return reply, faultOf(reply)
}

func (n *node) get(ctx context.Context, session string, r route) (probe.Reply, error) {
	svid, err := n.svid(ctx, session, r.as)
	if err != nil {
		return probe.Reply{}, err
	}
	config := pki.NodeToGateway(n.root, pki.Gateway{Name: n.gateway.GetName()}, svid)
	config.VerifyConnection = nil // Its CA and its name are still checked. The API does not say which enrolment it is.
	conn, err := (&tls.Dialer{Config: config}).DialContext(ctx, "tcp", n.gateway.GetAddress())
	if err != nil {
		return probe.Reply{}, err
	}
	defer conn.Close()
	far, err := tunnel.Open(ctx, conn.(*tls.Conn), tunnel.Request{Host: hostOf(r.step.Address), Port: n.port})
	if err != nil {
		return probe.Reply{}, err
	}
	return probe.Request(far, r.step), nil
}

func (n *node) svid(ctx context.Context, session string, as fleet.Decoy) (*tls.Certificate, error) {
	name := [2]string{session, as.Name()}
	if svid := n.svids[name]; svid != nil && time.Until(svid.Leaf.NotAfter) > 2*time.Minute {
		return svid, nil
	}
	key, err := pki.NewKey()
	if err != nil {
		return nil, err
	}
	csr, err := pki.NewCSR(key)
	if err != nil {
		return nil, err
	}
	issued, err := n.link.Identity.IssueX509SVID(ctx, &pb.IssueX509SVIDRequest{Session: session, Destination: as.Name(), Csr: string(csr)})
	if err != nil {
		return nil, err
	}
	chain, err := pki.ParseCertificates([]byte(issued.GetChain()))
	if err != nil {
		return nil, err
	}
	n.svids[name] = &tls.Certificate{Certificate: [][]byte{chain[0].Raw}, PrivateKey: key, Leaf: chain[0]}
	return n.svids[name], nil
}

// hasAddressOf reports whether the node listens on this host. Loopback does not count, since every host has it.
func (d *drill) hasAddressOf(name string) bool {
	described, _ := d.Client.Nodes.GetNode(d.ctx, &pb.GetNodeRequest{Name: name}) // No answer means no.
	at, err := netip.ParseAddrPort(described.GetAddress())
	return err == nil && !at.Addr().IsLoopback() && isOwn(at.Addr())
}
