package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/uplink"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

// enrol loads the node's enrolment, joining first if it has none.
func (a *agent) enrol(ctx context.Context) (*wire.Enrolment, error) {
	stored := &wire.Enrolment{}
	if err := record.Load(a.layout.enrolment(), stored); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if len(stored.GetCertificate()) == 0 {
		if err := a.join(ctx, stored); err != nil {
			return nil, fmt.Errorf("cannot join the fleet: %w", err)
		}
	}
	if a.Name != "" && a.Name != stored.GetName() {
		return nil, fmt.Errorf("%s belongs to node %s and cannot become %s; leave out --name, or use another data directory", a.layout.data, stored.GetName(), a.Name)
	}
	return stored, nil
}

// connect returns the way to the servers. It alone changes the enrolment while it runs.
func (a *agent) connect() (*uplink.Link, error) {
	link, err := uplink.New(uplink.Config{
		Enrolment: a.enrolment, Servers: a.Servers, Log: a.Log,
		Save: func(enrolment *wire.Enrolment) error { return record.Save(a.layout.enrolment(), enrolment) },
	})
	if err != nil {
		return nil, fmt.Errorf("cannot read %s: %w", a.layout.enrolment(), err)
	}
	return link, nil
}

func (a *agent) join(ctx context.Context, stored *wire.Enrolment) error {
	if err := a.layout.checkErased(); err != nil {
		return err
	}
	if a.JoinToken == "" || len(a.CACert) == 0 {
		return errors.New("a new node needs --join-token-file and --cacert; make a token with `bulkhead node token`, and copy ca.pem from a server's data directory")
	}
	roots, err := pki.ParseCertificates(a.CACert)
	if err != nil {
		return fmt.Errorf("cannot read the CA certificate: %w", err)
	}
	stored.Version, stored.Root, stored.Name = record.Version, roots[0].Raw, cmp.Or(a.Name, shortHostname())
	if err := fleet.ValidateName(stored.GetName()); err != nil {
		return fmt.Errorf("%w; choose another with --name", err)
	}
	csr, err := a.requestCertificate(stored)
	if err != nil {
		return err
	}

	link := transport.NewClient(uplink.Spread(a.Servers), pki.NodeToServer(roots[0], nil))
	defer link.Close()
	servers := wireconnect.NewSyncServiceClient(link, transport.BaseURL)
	var refusal error
	err = a.retry(ctx, "join", func(ctx context.Context) error {
		response, err := servers.Join(ctx, &wire.JoinRequest{Token: a.JoinToken, Name: stored.GetName(), Csr: csr})
		if connect.IsWireError(err) && connect.CodeOf(err) != connect.CodeUnavailable && connect.CodeOf(err) != connect.CodeDeadlineExceeded {
			refusal = err
			return nil
		}
		stored.Certificate, stored.Partition = response.GetCertificate(), response.GetPartition()
		return err
	})
	if err = cmp.Or(err, refusal); err != nil {
		return err
	}
	a.Log.Info().Str("sensitivity", stored.GetPartition().GetSensitivity()).Str("tenancy", stored.GetPartition().GetTenancy()).Msg("joined the fleet")
	return record.Save(a.layout.enrolment(), stored)
}

// requestCertificate stores the key first: each join spends the token, but one with the same key can be repeated.
func (a *agent) requestCertificate(stored *wire.Enrolment) (csr []byte, err error) {
	if len(stored.GetKey()) == 0 {
		key, err := pki.NewKey()
		if err != nil {
			return nil, err
		}
		if stored.Key, err = pki.EncodeKey(key); err != nil {
			return nil, err
		}
	}
	key, err := pki.ParseKey(stored.GetKey())
	if err != nil {
		return nil, err
	}
	if err := record.Save(a.layout.enrolment(), stored); err != nil {
		return nil, err
	}
	return pki.NewCSR(key)
}

func shortHostname() string {
	name, _ := os.Hostname() // An empty name is refused with the fix.
	name, _, _ = strings.Cut(strings.ToLower(name), ".")
	return name
}
