package cli

import (
	"context"
	"crypto/tls"
	"os"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
)

const sessionID = "spiffe://fleet.test/tenant/acme/pool/web/session/s1"

func fleetWithIssuer(t *testing.T) *fakeFleet {
	f := fleetWithRunningSession(t)
	f.rekey()
	return f
}

func (f *fakeFleet) rekey() {
	domain := spiffeid.RequireTrustDomainFromString("fleet.test")
	x509Key, err := issuer.NewX509Key(domain, time.Now())
	must(f.t, err)
	jwtKey, err := issuer.NewJWTKey()
	must(f.t, err)
	f.update(func() { f.issuer, err = issuer.New(domain, x509Key, jwtKey) })
	must(f.t, err)
}

func (f *fakeFleet) IssueX509SVID(_ context.Context, request *pb.IssueX509SVIDRequest) (*pb.X509SVID, error) {
	id, err := identity.ParseID(sessionID + "/dest/" + request.Destination)
	if err != nil {
		return nil, err
	}
	key, err := pki.ParseCSR([]byte(request.Csr))
	if err != nil {
		return nil, err
	}
	leaf, err := f.issuer.SignX509(id, key, time.Now())
	if err != nil {
		return nil, err
	}
	return &pb.X509SVID{Chain: string(pki.EncodeCertificate(leaf.Raw))}, nil
}

func (f *fakeFleet) IssueJWTSVID(_ context.Context, request *pb.IssueJWTSVIDRequest) (*pb.JWTSVID, error) {
	id, err := identity.ParseID(sessionID)
	if err != nil {
		return nil, err
	}
	token, _, err := f.issuer.SignJWT(id, "https://"+request.Destination+".test", time.Now())
	return &pb.JWTSVID{Token: token}, err
}

func (f *fakeFleet) GetBundle(context.Context, *pb.GetBundleRequest) (*pb.Bundle, error) {
	bundle := f.issuer.Bundle()
	document, err := bundle.Marshal()
	roots := pki.EncodeCertificate(bundle.X509Authorities()[0].Raw)
	return &pb.Bundle{TrustDomain: bundle.TrustDomain().Name(), X509Roots: string(roots), SpiffeBundle: string(document)}, err
}

func TestX509SVID(t *testing.T) {
	f := fleetWithIssuer(t)
	keyFile := f.write("svid.key", "readable by all")
	chain := f.command("identity x509 s1 --dest tickets --key-out svid.key").exits(0).stdout.String()
	_, err := tls.X509KeyPair([]byte(chain), []byte(f.read("svid.key")))
	must(t, err)
	info, err := os.Stat(keyFile)
	must(t, err)
	equal(t, info.Mode(), 0o600)

	f.write("svid.pem", chain)
	f.write("roots.pem", f.command("identity bundle").exits(0).stdout.String())
	f.command("identity verify --tenant acme --dest tickets svid.pem").exits(0).prints(sessionID + "/dest/tickets\n")
	f.command("identity verify --tenant acme --dest payroll svid.pem").exits(1).prints("")
	f.command("identity verify --tenant other --dest tickets svid.pem").exits(1).prints("")
	f.command("identity verify --tenant acme --audience https://tickets.test svid.pem").exits(1, "use --dest")

	f.rekey()
	f.command("identity verify --tenant acme --dest tickets svid.pem").exits(1).prints("")
	f.command("identity verify --tenant acme --dest tickets --bundle roots.pem svid.pem").exits(0)
}

func TestJWTSVID(t *testing.T) {
	f := fleetWithIssuer(t)
	token := f.command("identity jwt s1 --dest tickets").exits(0).stdout.String()
	f.write("bundle.json", f.command("identity bundle --format spiffe").exits(0).stdout.String())
	f.write("roots.pem", f.command("identity bundle").exits(0).stdout.String())

	const verify = "identity verify --tenant acme --audience "
	f.command(verify + "https://tickets.test").input(token).exits(0).prints(sessionID + "\n")
	f.command(verify + "https://tickets.test --bundle bundle.json -").input(token).exits(0).prints(sessionID + "\n")
	f.command(verify + "https://payroll.test").input(token).exits(1).prints("")
	f.command(verify+"https://tickets.test --bundle roots.pem").input(token).exits(1, "--format spiffe")
}
