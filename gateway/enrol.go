package gateway

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/uplink"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// enrolmentFile and the audit spool are all that a gateway stores. Secrets never reach its disk.
	enrolmentFile    = "enrolment"
	enrolmentVersion = 1
)

// enrol returns the way to the servers, joining first if the gateway has not.
func enrol(ctx context.Context, config Config) (link *uplink.Link, name string, err error) {
	path := filepath.Join(config.DataDir, enrolmentFile)
	up := uplink.Config{Log: config.Log, Save: func(enrolment *wire.Enrolment) error { return saveEnrolment(path, enrolment) }}
	if up.Servers, err = transport.ParseAddrs(config.Servers); err != nil {
		return nil, "", err
	}
	if up.Enrolment, err = loadEnrolment(path); err != nil {
		return nil, "", err
	}
	if len(up.Enrolment.GetCertificate()) == 0 {
		if err := join(ctx, config, up); err != nil {
			return nil, "", fmt.Errorf("cannot join the fleet: %w", err)
		}
	}
	if name = up.Enrolment.GetName(); config.Name != "" && config.Name != name {
		return nil, "", fmt.Errorf("%s belongs to gateway %s and cannot become %s; leave out --name, or use another data directory", config.DataDir, name, config.Name)
	}
	if link, err = uplink.New(up); err != nil {
		return nil, "", fmt.Errorf("cannot read %s: %w", path, err)
	}
	if _, isGateway := pki.GatewayOf(link.Certificate()); !isGateway {
		return nil, "", fmt.Errorf("%s belongs to node %s; give the gateway a data directory of its own", config.DataDir, name)
	}
	return link, name, nil
}

func join(ctx context.Context, config Config, up uplink.Config) error {
	if config.JoinToken == "" || len(config.CACert) == 0 {
		return errors.New("a new gateway needs --join-token-file and --cacert; make a token with `bulkhead gateway token`, and copy ca.pem from a server's data directory")
	}
	if err := uplink.Join(ctx, up, uplink.Application{Name: config.Name, Token: config.JoinToken, CACert: config.CACert, Gateway: true}); err != nil {
		return err
	}
	config.Log.Info().Msg("joined the fleet")
	return nil
}

func loadEnrolment(path string) (*wire.Enrolment, error) {
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return &wire.Enrolment{Version: enrolmentVersion}, nil
	}
	if err != nil {
		return nil, err
	}
	enrolment := &wire.Enrolment{}
	if err := proto.Unmarshal(content, enrolment); err != nil || enrolment.GetVersion() == 0 {
		return nil, fmt.Errorf("cannot read %s: it is corrupt; delete it, run `bulkhead gateway remove`, and join again with a new token", path)
	}
	if enrolment.GetVersion() != enrolmentVersion {
		return nil, fmt.Errorf("cannot read %s: it has version %d and this release reads %d; run the release that wrote it", path, enrolment.GetVersion(), enrolmentVersion)
	}
	return enrolment, nil
}

func saveEnrolment(path string, enrolment *wire.Enrolment) error {
	content, err := proto.Marshal(enrolment)
	if err != nil {
		return err
	}
	return durable.WriteFile(path, content, 0o600)
}
