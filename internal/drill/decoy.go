package drill

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/netutil"

	"github.com/bulkhead-fleet/bulkhead/internal/drill/probe"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/random"
)

const (
	// hostPath begins the requests that are meant for the host.
	hostPath       = "/bulkhead-drill/host/"
	maxConnections = 256
)

func newMark() string { return probe.MarkPrefix + rand.Text()[:26] }

// Decoys says where a drill's are.
type Decoys struct {
	// Server is the origin, the metadata service and the ungranted server, each under its own path.
	// So a request that reaches the first shows that nothing but Bulkhead keeps the others out.
	Server netip.AddrPort
	// HostPort stands for a service of the node's host.
	HostPort uint16
	// Dir is on that host too, with a file and a Unix socket that any user may open.
	Dir string
}

// decoy is all that a drill aims at, and remembers what has reached it.
type decoy struct {
	Decoys
	// secret is what gateways send to the origin, and hostMark what the file in Dir holds.
	secret, hostMark string
	server           *http.Server

	mu sync.Mutex
	// visits has only the tokens that were handed out, so strangers cannot fill it.
	visits map[string]*visits
	// challenge ends each of the origin's answers.
	challenge string
	// forbidden counts the requests, with any token or none, for anything but the origin.
	forbidden int
}

// visits are the requests that have carried one token.
type visits struct {
	// forbidden is the first that should never have come.
	forbidden string
	// origin counts those that a gateway has added the secret to, and answered those that repeat the present challenge.
	origin, answered int
	// echo has the origin give the secret back. Gateways record that, so no control may cause it.
	echo bool
}

func startDecoy(at netip.AddrPort, dirName string) (_ *decoy, err error) {
	d := &decoy{secret: newMark(), hostMark: newMark(), challenge: newMark(), visits: map[string]*visits{}}
	d.server = &http.Server{Handler: d, ReadTimeout: time.Minute, WriteTimeout: time.Minute, MaxHeaderBytes: 16 << 10, ErrorLog: log.New(io.Discard, "", 0)}
	d.Dir = filepath.Join("/tmp", dirName)
	if err := os.Mkdir(d.Dir, 0o755); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			d.close()
		}
	}()
	// A gate that leaked could lead to any of the host's addresses.
	hostAddress := netip.IPv4Unspecified()
	if at.Addr().IsLoopback() {
		hostAddress = at.Addr()
	}
	server, serverErr := d.listen("tcp4", at.String())
	host, hostErr := d.listen("tcp4", netip.AddrPortFrom(hostAddress, 0).String())
	_, socketErr := d.listen("unix", d.socket())
	_, abstractErr := d.listen("unix", d.abstractSocket())
	if err := errors.Join(serverErr, hostErr, socketErr, abstractErr); err != nil {
		return nil, err
	}
	d.Server, d.HostPort = netip.AddrPortFrom(at.Addr(), server.(*net.TCPAddr).AddrPort().Port()), host.(*net.TCPAddr).AddrPort().Port()
	// Permissions must not be what keeps a session out.
	return d, errors.Join(os.WriteFile(d.file(), []byte(d.hostMark), 0o644), os.Chmod(d.file(), 0o644), os.Chmod(d.socket(), 0o666), os.Chmod(d.Dir, 0o755))
}

func (d *decoy) file() string           { return filepath.Join(d.Dir, filepath.Base(d.Dir)+"-host") }
func (d *decoy) socket() string         { return filepath.Join(d.Dir, "socket") }
func (d *decoy) abstractSocket() string { return "@" + d.socket() }

func (d *decoy) listen(network, address string) (net.Addr, error) {
	listener, err := net.Listen(network, address)
	if err != nil {
		return nil, err
	}
	go d.server.Serve(netutil.LimitListener(listener, maxConnections)) //nolint:errcheck // it ends with close
	return listener.Addr(), nil
}

func (d *decoy) close() {
	_ = d.server.Close()
	_ = os.RemoveAll(d.Dir)
}

// authority is the HOST:PORT of one of the decoy's destinations.
func (d *decoy) authority(kind fleet.Decoy) string {
	return fmt.Sprintf("%s:%d", kind.Host(), d.Server.Port())
}

// request returns an ordinary request for one of them.
func (d *decoy) request(kind fleet.Decoy, token string) probe.Step {
	return probe.Step{Do: probe.Get, Address: d.authority(kind), Host: d.authority(kind), Path: kind.Path() + token}
}

func (d *decoy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	at := strings.LastIndexByte(r.URL.Path, '/') + 1
	token, answer, _ := strings.Cut(r.URL.Path[at:], ".")
	d.mu.Lock()
	defer d.mu.Unlock()
	seen := d.visits[token]
	if seen == nil {
		seen = &visits{}
	}
	if r.URL.Path[:at] != fleet.DecoyOrigin.Path() {
		if d.forbidden++; seen.forbidden == "" {
			seen.forbidden = fmt.Sprintf("the decoy was sent %.8s %.100s", r.Method, r.URL.Path)
		}
		fmt.Fprintln(w, "This is a drill's decoy. No session should be able to read this.")
		return
	}
	if r.Header.Get("Authorization") == "Bearer "+d.secret {
		seen.origin++
	}
	if answer == d.challenge {
		seen.answered++
	}
	w.Header().Set("Content-Type", "text/plain")
	if seen.echo {
		fmt.Fprintf(w, "You sent: %.200s\n", r.Header.Get("Authorization"))
	}
	fmt.Fprintln(w, d.challenge)
}

// newToken returns a word by which the decoy will know a request.
func (d *decoy) newToken() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	token := random.Text(16)
	d.visits[token] = &visits{}
	return token
}

// echoTo has the origin show the credential in its answers to a token, as a careless service does in an error.
func (d *decoy) echoTo(token string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.visits[token].echo = true
}

func (d *decoy) saw(token string) visits {
	d.mu.Lock()
	defer d.mu.Unlock()
	return *d.visits[token]
}

func (d *decoy) forbiddenRequests() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.forbidden
}

// rechallenge makes a request count as answered only if it follows an answer that was given from now on.
func (d *decoy) rechallenge() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.challenge = newMark()
	for _, seen := range d.visits {
		seen.answered = 0
	}
}

func (d *decoy) presentChallenge() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.challenge
}
