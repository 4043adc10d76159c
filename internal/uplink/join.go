package uplink

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
)

const joinTimeout = 10 * time.Second

// Application is what it takes to join a fleet.
type Application struct {
	// Name defaults to the host's.
	Name  string
	Token string
	// CACert is PEM.
	CACert  []byte
	Gateway bool
}

// Join completes and saves config.Enrolment. It waits for the servers, but not after they have refused.
func Join(ctx context.Context, config Config, application Application) error {
	roots, err := pki.ParseCertificates(application.CACert)
	if err != nil {
		return fmt.Errorf("cannot read the CA certificate: %w", err)
	}
	stored := config.Enrolment
	stored.Root, stored.Name = roots[0].Raw, cmp.Or(application.Name, shortHostname())
	if err := fleet.ValidateName(stored.GetName()); err != nil {
		return fmt.Errorf("%w; choose another with --name", err)
	}
	request := &wire.JoinRequest{Token: application.Token, Name: stored.GetName(), Gateway: application.Gateway}
	if request.Csr, err = requestCertificate(config); err != nil {
		return err
	}

	link := transport.NewClient(Spread(config.Servers), pki.NodeToServer(roots[0], nil))
	defer link.Close()
	servers := wireconnect.NewSyncServiceClient(link, transport.BaseURL)
	var refusal error
	err = lease.Retry(ctx, config.Log, "join", func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, joinTimeout)
		defer cancel()
		response, err := servers.Join(ctx, request)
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
	return config.Save(stored)
}

// requestCertificate stores the key first: each join spends the token, but one with the same key can be repeated.
func requestCertificate(config Config) (csr []byte, err error) {
	stored := config.Enrolment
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
	if err := config.Save(stored); err != nil {
		return nil, err
	}
	return pki.NewCSR(key)
}

func shortHostname() string {
	name, _ := os.Hostname() // An empty name is refused with the fix.
	name, _, _ = strings.Cut(strings.ToLower(name), ".")
	return name
}
