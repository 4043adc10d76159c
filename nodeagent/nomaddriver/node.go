package nomaddriver

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/uplink"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/datadir"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

var errNoNode = errors.New("no Bulkhead node has joined a fleet from the plugin's data_dir")

// node is this host's Bulkhead node, as its data directory shows it. The driver only reads there.
type node struct {
	mu      sync.Mutex
	dataDir string
	link    *link
}

// link reaches the servers as the node.
type link struct {
	*api.Client
	admissions wireconnect.NomadServiceClient
	enrolment  *wire.Enrolment
	close      func()
}

func (n *node) moveTo(dataDir string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.dataDir = dataDir
}

func (n *node) dir() string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.dataDir
}

// connect is called before each use, since the node's agent replaces its certificate and follows
// the servers as they move.
func (n *node) connect() (*link, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	enrolment := &wire.Enrolment{}
	err := record.Load(datadir.Enrolment(n.dataDir), enrolment)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%w; run Nomad's client as root", err)
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return nil, err
	case len(enrolment.GetCertificate()) == 0 || len(enrolment.GetServers()) == 0:
		return nil, fmt.Errorf("%w, %s; start `bulkhead node run` there, or correct data_dir", errNoNode, n.dataDir)
	case n.link != nil && proto.Equal(enrolment, n.link.enrolment):
		return n.link, nil
	}
	fresh, err := newLink(enrolment)
	if err != nil {
		return nil, fmt.Errorf("cannot use %s: %w", datadir.Enrolment(n.dataDir), err)
	}
	if n.link != nil {
		n.link.close() // Its calls go on to their ends.
	}
	n.link = fresh
	return fresh, nil
}

func newLink(enrolment *wire.Enrolment) (*link, error) {
	root, rootErr := x509.ParseCertificate(enrolment.GetRoot())
	key, keyErr := pki.ParseKey(enrolment.GetKey())
	if err := errors.Join(rootErr, keyErr); err != nil {
		return nil, err
	}
	dialer := pki.NodeToServer(root, &tls.Certificate{Certificate: [][]byte{enrolment.GetCertificate()}, PrivateKey: key})
	servers := uplink.Spread(enrolment.GetServers())
	client, err := api.NewClient(api.Config{Addrs: servers, TLS: dialer})
	if err != nil {
		return nil, err
	}
	private := transport.NewClient(servers, dialer)
	return &link{
		Client: client, admissions: wireconnect.NewNomadServiceClient(private, transport.BaseURL), enrolment: enrolment,
		close: func() { client.Close(); private.Close() },
	}, nil
}

// cgroupOf finds a session's cgroup, once its VM has booted.
func (n *node) cgroupOf(session string) (*cgroup.Group, error) {
	dir, err := filepath.EvalSymlinks(n.dir())
	if err != nil {
		return nil, err
	}
	run := &wire.Run{}
	if err := record.Load(filepath.Join(datadir.Sessions(dir), session+datadir.RunSuffix), run); err != nil {
		return nil, err
	}
	tree, err := cgroup.Find(datadir.Name(dir))
	if err != nil {
		return nil, err
	}
	return tree.Group(run.GetVm()), nil
}
