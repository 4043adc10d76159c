package verifier_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/identity/verifier"
)

func Example() {
	fleet, err := api.NewClient(api.Config{Addrs: []string{"fleet.example.test:7420"}, Token: os.Getenv("BULKHEAD_TOKEN")})
	if err != nil {
		log.Fatal(err)
	}
	sessions, err := verifier.New(context.Background(), verifier.Config{Fleet: fleet.Identity, Destination: "acme/tickets"})
	if err != nil {
		log.Fatal(err)
	}
	own, err := tls.LoadX509KeyPair("tickets.pem", "tickets.key")
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", ":443")
	if err != nil {
		log.Fatal(err)
	}

	server := &http.Server{
		TLSConfig: sessions.TLSConfig(&tls.Config{Certificates: []tls.Certificate{own}}),
		Handler: sessions.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			id, _ := verifier.FromContext(r.Context())
			fmt.Fprintln(w, "hello,", id.Session())
		})),
	}
	log.Print(server.ServeTLS(sessions.Listener(listener), "", ""))
}
