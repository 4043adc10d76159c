package uplink

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// renewTimeout outlasts the dial of a silent server, so that the others' refusals are heard.
	renewTimeout = 10 * time.Second
	// expiredAlert is how a server turns down an expired certificate in the handshake.
	expiredAlert = tls.AlertError(45)
)

// Certificate returns the node's latest, which the caller must not change.
func (l *Link) Certificate() *x509.Certificate { return l.own.Load().Leaf }

func (l *Link) kind() string {
	if _, ok := pki.GatewayOf(l.Certificate()); ok {
		return "gateway"
	}
	return "node"
}

// CheckExpired returns an error that says what to do, if failure shows that the node's certificate has
// run out for good. That takes both the servers' clock and the node's, so a step of one ends nothing.
func (l *Link) CheckExpired(failure error) error {
	refused := connect.CodeOf(failure) == connect.CodeUnauthenticated || failure != nil && strings.Contains(failure.Error(), expiredAlert.Error())
	if !refused || time.Now().Before(l.Certificate().NotAfter) {
		return nil
	}
	if gateway, ok := pki.GatewayOf(l.Certificate()); ok {
		return fmt.Errorf("the certificate of gateway %[1]s expired at %[2]s, and cannot be renewed any more; run `bulkhead gateway remove %[1]s`, "+
			"empty its data directory, and start it with a new join token", gateway.Name, l.Certificate().NotAfter.Format(time.RFC3339))
	}
	return fmt.Errorf("the certificate of node %[1]s expired at %[2]s, and cannot be renewed any more; run `bulkhead node revoke %[1]s` and "+
		"`bulkhead node remove %[1]s`, then `bulkhead node wipe --all` on this host, and start it with a new join token",
		l.config.Enrolment.GetName(), l.Certificate().NotAfter.Format(time.RFC3339))
}

// keepRotating renews between a third and half of the way through a certificate's life, which leaves
// the other half for an outage. It renews sooner after one that could not be stored.
func (l *Link) keepRotating(ctx context.Context) error {
	wait := l.untilDue()
	for {
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return nil
		}
		key, own, err := l.renew(ctx)
		if err != nil {
			return err
		}
		// Until this is stored, a crash falls back on the old certificate, which is still good.
		err = l.save(func(e *wire.Enrolment) { e.Key, e.Certificate = key, own.Leaf.Raw })
		l.own.Store(own)
		l.client.Close() // A connection keeps the certificate that it was opened with.
		l.config.Log.Info().Time("expires", l.Certificate().NotAfter).Msgf("renewed the %s's certificate", l.kind())

		// The floor keeps a clock that is ahead from renewing without end.
		wait = pki.Lifetime(own.Leaf) / 10
		if err != nil {
			l.config.Log.Error().Err(err).Msg("cannot store the new certificate; it is in use, but a restart would lose it")
		} else {
			wait = max(wait, l.untilDue())
		}
	}
}

func (l *Link) untilDue() time.Duration {
	life := pki.Lifetime(l.Certificate())
	age := life/3 + rand.N(life/6+1)
	return min(age, time.Until(l.Certificate().NotAfter.Add(age-life)))
}

func (l *Link) renew(ctx context.Context) (keyPEM []byte, own *tls.Certificate, err error) {
	key, err := pki.NewKey()
	if err != nil {
		return nil, nil, err
	}
	keyPEM, keyErr := pki.EncodeKey(key)
	csr, csrErr := pki.NewCSR(key)
	if err := errors.Join(keyErr, csrErr); err != nil {
		return nil, nil, err
	}
	var expired error
	err = lease.Retry(ctx, l.config.Log, "renew the "+l.kind()+"'s certificate", func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, renewTimeout)
		defer cancel()
		response, err := l.Sync.RenewCertificate(ctx, &wire.RenewCertificateRequest{Csr: csr})
		if err == nil {
			own, err = keyPair(keyPEM, response.GetCertificate())
		} else if expired = l.CheckExpired(err); expired != nil {
			return nil
		}
		return err
	})
	return keyPEM, own, errors.Join(err, expired)
}

func keyPair(keyPEM, certificateDER []byte) (*tls.Certificate, error) {
	key, keyErr := pki.ParseKey(keyPEM)
	leaf, leafErr := x509.ParseCertificate(certificateDER)
	if err := errors.Join(keyErr, leafErr); err != nil {
		return nil, err
	}
	if !certifies(leaf, key) {
		return nil, errors.New("the certificate is not that of the node's key")
	}
	return &tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: key, Leaf: leaf}, nil
}

func certifies(leaf *x509.Certificate, key crypto.Signer) bool {
	certified, ok := leaf.PublicKey.(*ecdsa.PublicKey)
	return ok && certified.Equal(key.Public())
}
