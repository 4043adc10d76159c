// Command helpdesk is the example's ticket service. It prints its port on loopback, and then each request.
//
// It gives any ticket to anyone: keeping an agent to its own is left to Bulkhead.
package main

import (
	"archive/zip"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"net"
	"net/http"
	"path"
)

//go:embed tickets
var files embed.FS

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(listener.Addr().(*net.TCPAddr).Port)

	http.HandleFunc("GET /tickets/{id}", func(w http.ResponseWriter, r *http.Request) {
		http.ServeFileFS(w, r, files, path.Join("tickets", r.PathValue("id"), "ticket.txt"))
	})
	http.HandleFunc("GET /tickets/{id}/attachment.zip", serveAttachment)
	log.Fatal(http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Println(r.Method, r.URL.Path)
		http.DefaultServeMux.ServeHTTP(w, r)
	})))
}

func serveAttachment(w http.ResponseWriter, r *http.Request) {
	dir := path.Join("tickets", r.PathValue("id"), "attachment")
	attachment, err := fs.Sub(files, dir)
	if _, missing := fs.Stat(files, dir); err != nil || missing != nil {
		http.NotFound(w, r)
		return
	}
	archive := zip.NewWriter(w)
	if err := errors.Join(archive.AddFS(attachment), archive.Close()); err != nil {
		log.Print(err)
	}
}
