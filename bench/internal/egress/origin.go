package egress

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"
)

const (
	originHost = "origin.test"
	replyBytes = 1024
)

// reply is the body of every answer.
var reply = []byte(`{"text":"` + strings.Repeat("The printer on the third floor is out of paper. ", 32)[:replyBytes-12] + "\"}\n")

// An origin is an HTTPS server on loopback that answers only requests with its secret.
type origin struct {
	secret string
	// certificate is PEM. certFile holds it, and pairFile its key too, so that the peers can show the same one.
	certificate        []byte
	certFile, pairFile string
	// http1 offers only HTTP/1.1, and http2 both, so that every proxy speaks to the origin what its client does.
	http1, http2 *http.Server
	served       atomic.Int64
}

func startOrigin(dir string) (*origin, error) {
	o := &origin{secret: "key_" + rand.Text(), certFile: filepath.Join(dir, "origin.pem"), pairFile: filepath.Join(dir, "origin-pair.pem")}
	pair, err := o.makeCertificate()
	if err != nil {
		return nil, err
	}
	if o.http1, err = o.listen(pair, false); err != nil {
		return nil, err
	}
	if o.http2, err = o.listen(pair, true); err != nil {
		_ = o.http1.Close()
		return nil, err
	}
	return o, nil
}

func (o *origin) makeCertificate() (pair tls.Certificate, _ error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return pair, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: originHost}, DNSNames: []string{originHost}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(0, 0, 1),
		KeyUsage: x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign, BasicConstraintsValid: true, IsCA: true,
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return pair, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return pair, err
	}
	o.certificate = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})
	both := append(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), o.certificate...)
	if err := os.WriteFile(o.certFile, o.certificate, 0o600); err != nil {
		return pair, err
	}
	return tls.Certificate{Certificate: [][]byte{certDER}, PrivateKey: key}, os.WriteFile(o.pairFile, both, 0o600)
}

func (o *origin) listen(pair tls.Certificate, http2 bool) (*http.Server, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	server := &http.Server{
		Addr: listener.Addr().String(), Handler: o, Protocols: &http.Protocols{},
		TLSConfig: &tls.Config{Certificates: []tls.Certificate{pair}}, ErrorLog: log.New(io.Discard, "", 0),
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(http2)
	go server.ServeTLS(listener, "", "") //nolint:errcheck // If it fails, so does the client.
	return server, nil
}

func (o *origin) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if got := r.Header["Authorization"]; len(got) != 1 || got[0] != "Bearer "+o.secret {
		http.Error(w, "the credential did not arrive", http.StatusUnauthorized)
		return
	}
	o.served.Add(1)
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(reply)
}

func (o *origin) address(http2 bool) string {
	if http2 {
		return o.http2.Addr
	}
	return o.http1.Addr
}

func (o *origin) url(http2 bool) string {
	_, port, _ := net.SplitHostPort(o.address(http2))
	return fmt.Sprintf("https://%s:%s", originHost, port)
}

func (o *origin) close() { _, _ = o.http1.Close(), o.http2.Close() }
