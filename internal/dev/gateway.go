package dev

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

const gatewayName = "gateway-1"

// startGateway comes before the nodes, so that their first lease already names it.
func (f *fleet) startGateway(ctx context.Context, env Env) error {
	dir, tokenFile := f.path(gatewayName), f.path(gatewayName+".token")
	gateway, err := f.gateway(ctx)
	switch {
	case err != nil:
	case gateway == nil:
		err = f.admitGateway(ctx, dir, tokenFile)
	case gateway.GetState() == api.NodeRevoked:
		f.Notify("%s is revoked and stays down; to replace it, run `bulkhead gateway remove %[1]s` and start again", gatewayName)
		return nil
	}
	if err != nil {
		return err
	}
	args := []string{"gateway", "run", "--data-dir", dir, "--name", gatewayName, "--addr", env.Addr, "--cacert", env.CACert,
		"--join-token-file", tokenFile, "--listen", "127.0.0.1:0", "--drain-timeout", "2s", "--metadata-range", f.metadataRanges()}
	for host, addresses := range f.Hosts {
		for _, address := range addresses {
			args = append(args, "--add-host", host+"="+address.String())
		}
	}
	if err := f.children.start(gatewayName, args...); err != nil {
		return err
	}
	return f.await(ctx, gatewayName, func() error {
		gateway, err := f.gateway(ctx)
		switch state := gateway.GetState(); {
		case err != nil:
			return err
		case gateway == nil:
			return errors.New("it has not joined")
		case state == api.NodeUnreachable || state == api.NodeUnfit:
			return fmt.Errorf("it is %s", state)
		case state == api.NodeSuspended:
			f.Notify("%s is suspended after a recovery; run `bulkhead gateway confirm %[1]s`", gatewayName)
		}
		return nil
	})
}

func (f *fleet) metadataRanges() string {
	var ranges []string
	for _, prefix := range f.AlsoMetadata {
		ranges = append(ranges, prefix.String())
	}
	return strings.Join(ranges, ",")
}

// gateway returns nil until it has joined.
func (f *fleet) gateway(ctx context.Context) (*pb.Gateway, error) {
	list, err := f.client.Gateways.ListGateways(ctx, &pb.ListGatewaysRequest{})
	for _, gateway := range list.GetGateways() {
		if gateway.GetName() == gatewayName {
			return gateway, nil
		}
	}
	return nil, err
}

// admitGateway also clears what a removed gateway of the same name left.
func (f *fleet) admitGateway(ctx context.Context, dir, tokenFile string) error {
	token, err := f.client.Gateways.CreateGatewayToken(ctx, &pb.CreateGatewayTokenRequest{})
	if err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(dir), durable.WriteFile(tokenFile, []byte(token.GetToken()+"\n"), 0o600))
}
