package e2b

import (
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

const (
	// maxFilesAtOnce bounds the answer to one write. Their content is bounded by the sandbox's disk.
	maxFilesAtOnce = 10_000
	// maxDiscardedBytes is how much of a refused write is read, so that its sender gets to see the refusal.
	maxDiscardedBytes = 64 << 20
)

var fileParameters = []string{"path", "username"}

func (e *endpoint) readFile(w http.ResponseWriter, r *http.Request) error {
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	chunks, err := e.fleet.Guest.ReadFile(ctx, fileRequest(ctx, r.URL.Query().Get("path")))
	if err != nil {
		return err
	}
	defer chunks.Close()
	more := chunks.Receive()
	if err := chunks.Err(); err != nil {
		return err
	}

	w.Header().Set("Content-Type", "application/octet-stream")
	var content io.Writer = w
	finish := chunks.Err
	// Clients offer a list of encodings unasked. The SDKs' option names this one alone.
	if r.Header.Get("Accept-Encoding") == "gzip" {
		w.Header().Set("Content-Encoding", "gzip")
		compressed := gzip.NewWriter(w)
		content, finish = compressed, compressed.Close
	}
	for ; more && err == nil; more = chunks.Receive() {
		_, err = content.Write(chunks.Msg().GetData())
	}
	if err != nil || chunks.Err() != nil || finish() != nil {
		// The status has been sent, so only a broken stream can keep a part from passing for the whole.
		panic(http.ErrAbortHandler)
	}
	return nil
}

type writtenFile struct {
	Name string `json:"name"`
	Path string `json:"path"`
	Type string `json:"type"`
}

func (e *endpoint) writeFiles(w http.ResponseWriter, r *http.Request) error {
	var written []writtenFile
	err := eachUpload(r, func(name string, content io.Reader) error {
		if len(written) == maxFilesAtOnce {
			return invalid("one request writes at most %d files, and those are written; send the rest in another", maxFilesAtOnce)
		}
		info, err := e.writeFile(r.Context(), name, content)
		written = append(written, writtenFile{Name: path.Base(info.GetPath()), Path: info.GetPath(), Type: "file"})
		return err
	})
	if err == nil && len(written) == 0 {
		err = invalid("the request has no file")
	}
	if err != nil {
		_, _ = io.CopyN(io.Discard, r.Body, maxDiscardedBytes)
		return err
	}
	reply(w, http.StatusOK, written)
	return nil
}

// eachUpload hands over the files of a request: its whole body, or the parts of a form.
func eachUpload(r *http.Request, write func(name string, content io.Reader) error) error {
	for header := range r.Header {
		if strings.HasPrefix(header, "X-Metadata-") {
			return cannotHonour("metadata on files", "keep it in a file of its own")
		}
	}
	var body io.Reader = r.Body
	switch encoding := r.Header.Get("Content-Encoding"); encoding {
	case "":
	case "gzip":
		var err error
		if body, err = gzip.NewReader(body); err != nil {
			return unreadable(err)
		}
	default:
		return invalid("the Content-Encoding is gzip or none, not %.32q", encoding)
	}
	name := r.URL.Query().Get("path")
	switch kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind {
	case "application/octet-stream":
		return write(name, body)
	case "multipart/form-data":
		return eachPart(multipart.NewReader(body, parameters["boundary"]), name, write)
	}
	return invalid("the Content-Type is application/octet-stream or multipart/form-data")
}

// formEscapes undoes what a form does to a file's name.
var formEscapes = strings.NewReplacer("%22", `"`, "%0A", "\n", "%0D", "\r")

// eachPart names a file as its part does, unless the form's only file has been named already.
func eachPart(form *multipart.Reader, only string, write func(name string, content io.Reader) error) error {
	for first := true; ; first = false {
		part, err := form.NextRawPart()
		switch {
		case err == io.EOF: // A form that is cut short gives an error that wraps this one.
			return nil
		case err != nil:
			return unreadable(err)
		case part.FormName() != "file":
			return invalid(`a form has only fields named "file", not %.64q`, part.FormName())
		case only != "" && !first:
			return invalid("the request has one path and several files; name each in its own part")
		}
		// Part.FileName would drop the directories.
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		if err := write(cmp.Or(only, formEscapes.Replace(disposition["filename"])), part); err != nil {
			return err
		}
	}
}

func unreadable(err error) error { return invalid("cannot read the upload: %w", err) }

// writeFile cancels its call if the content breaks off, which leaves the file as it was.
func (e *endpoint) writeFile(ctx context.Context, name string, content io.Reader) (*pb.FileInfo, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	upload, err := e.fleet.Guest.WriteFile(ctx)
	if err != nil {
		return nil, err
	}
	v, buffer := visitOf(ctx), make([]byte, api.MaxChunkBytes)
	message := &pb.WriteFileRequest{Session: v.sandbox, Path: name, UnixUser: v.user}
	for ; ; message = (&pb.WriteFileRequest{}) {
		n, readErr := content.Read(buffer)
		message.Data = buffer[:n]
		if readErr != nil && !errors.Is(readErr, io.EOF) {
			return nil, unreadable(readErr)
		}
		// A send that the fleet's answer has cut short fails with io.EOF.
		if err := upload.Send(message); err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		} else if err != nil || readErr != nil {
			return upload.CloseAndReceive()
		}
	}
}
