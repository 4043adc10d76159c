package cli

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/nodeagent"
)

func (a *app) identityCommand() *cobra.Command {
	return noun("identity", "Issue and verify the identities of sessions",
		a.jwtCommand(), a.x509Command(), a.socketCommand(), a.bundleCommand(), a.verifyCommand(), a.introspectCommand(), a.rotateCommand())
}

func (a *app) jwtCommand() *cobra.Command {
	var destination string
	cmd := &cobra.Command{
		Use:     "jwt ID --dest DESTINATION",
		Short:   "Print a session's JWT-SVID for one destination",
		Example: "  bulkhead identity jwt " + exampleID + " --dest tickets",
		Args:    takes("ID"),
		PreRunE: requires("dest"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if err := a.awaitStart(ctx, args[0]); err != nil {
				return err
			}
			svid, err := a.client.Identity.IssueJWTSVID(ctx, &pb.IssueJWTSVIDRequest{Session: args[0], Destination: destination})
			if err != nil {
				return err
			}
			return a.print(svid, func(p *page) { p.linef("%s", svid.Token) })
		}),
	}
	cmd.Flags().StringVar(&destination, "dest", "", "the destination's `name` within the session's tenant")
	return cmd
}

func (a *app) x509Command() *cobra.Command {
	var destination, keyFile string
	cmd := &cobra.Command{
		Use:     "x509 ID --dest DESTINATION",
		Short:   "Print a session's X.509-SVID for one destination",
		Long:    "Print a session's X.509-SVID for one destination, as a PEM chain.\nIts key is made here and never sent. Without --key-out it is thrown away.",
		Example: "  bulkhead identity x509 " + exampleID + " --dest tickets --key-out svid.key > svid.pem",
		Args:    takes("ID"),
		PreRunE: requires("dest"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if err := a.awaitStart(ctx, args[0]); err != nil {
				return err
			}
			svid, key, err := a.issueX509(ctx, args[0], destination)
			if err != nil {
				return err
			}
			if keyFile != "" {
				if err := writeKey(keyFile, key); err != nil {
					return fmt.Errorf("cannot write the key: %w", err)
				}
			}
			return a.print(svid, func(p *page) { p.lines(svid.Chain) })
		}),
	}
	cmd.Flags().StringVar(&destination, "dest", "", "the destination's `name` within the session's tenant")
	cmd.Flags().StringVar(&keyFile, "key-out", "", "write the private key to this `file`, with mode 0600")
	return cmd
}

func (a *app) issueX509(ctx context.Context, session, destination string) (svid *pb.X509SVID, keyPEM []byte, err error) {
	key, err := pki.NewKey()
	if err != nil {
		return nil, nil, err
	}
	csr, err := pki.NewCSR(key)
	if err != nil {
		return nil, nil, err
	}
	if keyPEM, err = pki.EncodeKey(key); err != nil {
		return nil, nil, err
	}
	svid, err = a.client.Identity.IssueX509SVID(ctx, &pb.IssueX509SVIDRequest{Session: session, Destination: destination, Csr: string(csr)})
	return svid, keyPEM, err
}

// writeKey replaces the file: one that exists may be readable by others, or open already.
func writeKey(path string, key []byte) error {
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	return durable.WriteFile(path, key, 0o600)
}

func (a *app) rotateCommand() *cobra.Command {
	request := &pb.RotateKeysRequest{}
	cmd := &cobra.Command{
		Use:     "rotate",
		Short:   "Replace the keys that sign identities, ahead of schedule",
		Example: "  bulkhead identity rotate",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			rotation, err := a.client.Identity.RotateKeys(ctx, request)
			if err != nil {
				return err
			}
			return a.print(rotation, func(p *page) {
				if request.Compromised {
					p.linef("Key %s signs, and every other is withdrawn; relying parties must fetch the bundle again", rotation.KeyId)
				} else {
					p.linef("Key %s is published, and signs in %s", rotation.KeyId, rotation.SignsIn.AsDuration().Round(time.Second))
				}
			})
		}),
	}
	cmd.Flags().BoolVar(&request.Compromised, "compromised", false, "withdraw the old keys at once; every SVID that is out stops working")
	return cmd
}

func (a *app) socketCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "socket ID",
		Short:   "Print where this host serves a session's SPIFFE Workload API; it needs root",
		Example: "  export SPIFFE_ENDPOINT_SOCKET=$(bulkhead identity socket " + exampleID + ")",
		Args:    takes("ID"),
		RunE: func(_ *cobra.Command, args []string) error {
			path, err := nodeagent.WorkloadSocket(args[0])
			if err != nil {
				return err
			}
			return a.print(map[string]string{"endpoint": "unix://" + path}, func(p *page) { p.linef("unix://%s", path) })
		},
	}
}
