// Command bulkhead-tickets is the ticket service of the tutorial and the demo, and a client for a guest that has none.
//
// The service answers HTTPS on loopback to whoever has the token in $TICKETS_TOKEN, and writes its CA
// and its port to a directory. The client knows of no token, proxy or CA.
package main

import (
	"crypto/tls"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
)

func main() {
	log.SetFlags(0)
	err := errors.New("usage: bulkhead-tickets serve HOST DIRECTORY, or bulkhead-tickets get URL")
	switch args := os.Args[1:]; {
	case len(args) == 3 && args[0] == "serve":
		err = serve(args[1], args[2], os.Getenv("TICKETS_TOKEN"))
	case len(args) == 2 && args[0] == "get":
		err = get(args[1])
	}
	if err != nil {
		log.Fatal(err)
	}
}

func get(url string) error {
	response, err := http.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err = io.Copy(os.Stdout, response.Body); err == nil && response.StatusCode != http.StatusOK {
		err = errors.New(response.Status)
	}
	return err
}

func serve(host, dir, token string) error {
	ca, err := tunnel.NewCA(host, time.Now())
	if err != nil {
		return err
	}
	leaf, err := ca.Leaf(host)
	if err != nil {
		return err
	}
	listener, err := tls.Listen("tcp", "127.0.0.1:0", &tls.Config{Certificates: []tls.Certificate{*leaf}})
	if err != nil {
		return err
	}
	port := listener.Addr().(*net.TCPAddr).Port
	if err := errors.Join(
		os.WriteFile(filepath.Join(dir, "tickets.pem"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca.CertificateDER()}), 0o644),
		os.WriteFile(filepath.Join(dir, "tickets.port"), fmt.Append(nil, port), 0o644),
	); err != nil {
		return err
	}
	http.HandleFunc("GET /tickets/{id}", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+token {
			fmt.Println("GET", r.URL.Path, "without the token")
			http.Error(w, "who are you?", http.StatusUnauthorized)
			return
		}
		fmt.Println("GET", r.URL.Path, "with the token")
		fmt.Fprintf(w, "Ticket %s: the printer is on fire\n", r.PathValue("id"))
	})
	log.Printf("serving https://%s:%d", host, port)
	return http.Serve(listener, nil)
}
