package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"github.com/bulkhead-fleet/bulkhead/internal/uplink"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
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
	link, err := uplink.New(a.uplinkConfig(a.enrolment))
	if err != nil {
		return nil, fmt.Errorf("cannot read %s: %w", a.layout.enrolment(), err)
	}
	return link, nil
}

func (a *agent) uplinkConfig(stored *wire.Enrolment) uplink.Config {
	return uplink.Config{
		Enrolment: stored, Servers: a.Servers, Log: a.Log,
		Save: func(enrolment *wire.Enrolment) error { return record.Save(a.layout.enrolment(), enrolment) },
	}
}

func (a *agent) join(ctx context.Context, stored *wire.Enrolment) error {
	if err := a.layout.checkErased(); err != nil {
		return err
	}
	if a.JoinToken == "" || len(a.CACert) == 0 {
		return errors.New("a new node needs --join-token-file and --cacert; make a token with `bulkhead node token`, and copy ca.pem from a server's data directory")
	}
	stored.Version = record.Version
	if err := uplink.Join(ctx, a.uplinkConfig(stored), uplink.Application{Name: a.Name, Token: a.JoinToken, CACert: a.CACert}); err != nil {
		return err
	}
	a.Log.Info().Str("sensitivity", stored.GetPartition().GetSensitivity()).Str("tenancy", stored.GetPartition().GetTenancy()).Msg("joined the fleet")
	return nil
}
