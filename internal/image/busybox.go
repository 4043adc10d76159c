package image

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"debug/elf"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

const (
	busyboxVariable = "BULKHEAD_BUSYBOX"
	busyboxFix      = "run lib/bulkhead/fetch-guest or, in a clone, `make setup`; or install Debian's busybox-static, or set " + busyboxVariable + " to a static busybox"

	busyboxPasswd = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"
	busyboxGroup  = "root:x:0:\nnobody:x:65534:\n"
	// busyboxBash is for clients that always ask for bash, such as the E2B SDKs. They get busybox's shell.
	busyboxBash = "#!/bin/sh\nexec /bin/sh \"$@\"\n"
)

// buildBusybox makes an image of the host's busybox. Its digest depends on that binary alone.
func buildBusybox(ctx context.Context) (*memoryStore, error) {
	binary, applets, err := readBusybox(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w; %s", err, busyboxFix)
	}
	archive, err := busyboxLayer(binary, applets)
	if err != nil {
		return nil, err
	}

	built := &memoryStore{blobs: map[v1.Hash][]byte{}}
	layer := built.add(types.OCIUncompressedLayer, archive)
	config, err := json.Marshal(v1.ConfigFile{
		OS:           "linux",
		Architecture: runtime.GOARCH,
		RootFS:       v1.RootFS{Type: "layers", DiffIDs: []v1.Hash{layer.Digest}},
		Config: v1.Config{
			Cmd:        []string{"sleep", "infinity"},
			Env:        []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
			WorkingDir: "/work",
		},
	})
	if err != nil {
		return nil, err
	}
	manifest, err := json.Marshal(v1.Manifest{
		SchemaVersion: 2,
		MediaType:     types.OCIManifestSchema1,
		Config:        built.add(types.OCIConfigJSON, config),
		Layers:        []v1.Descriptor{layer},
	})
	if err != nil {
		return nil, err
	}
	built.manifest = built.add(types.OCIManifestSchema1, manifest).Digest
	return built, nil
}

func readBusybox(ctx context.Context) (binary []byte, applets []string, err error) {
	shipped, _ := exec.LookPath(filepath.Join(host.AssetDir(), "busybox")) // Empty if there is none.
	path, err := exec.LookPath(cmp.Or(os.Getenv(busyboxVariable), shipped, "busybox"))
	if err != nil {
		return nil, nil, err
	}
	if binary, err = os.ReadFile(path); err != nil {
		return nil, nil, err
	}
	program, err := elf.NewFile(bytes.NewReader(binary))
	if err != nil {
		return nil, nil, fmt.Errorf("%s is not an ELF program", path)
	}
	if slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return nil, nil, fmt.Errorf("%s is dynamically linked", path)
	}

	command := exec.CommandContext(ctx, path, "--list")
	command.Args[0] = "busybox" // under another name it would act as the applet of that name
	listing, err := command.Output()
	if err != nil {
		return nil, nil, fmt.Errorf("%s does not list its applets: %w", path, err)
	}
	applets = strings.Fields(string(listing))
	for _, needed := range []string{"sh", "sleep"} {
		if !slices.Contains(applets, needed) {
			return nil, nil, fmt.Errorf("%s has no %s applet", path, needed)
		}
	}
	return binary, slices.DeleteFunc(applets, func(name string) bool { return name == "busybox" }), nil
}

func busyboxLayer(binary []byte, applets []string) ([]byte, error) {
	type file struct {
		kind         byte
		name, target string
		mode         int64
		content      []byte
	}
	var files []file
	for _, name := range []string{"bin/", "dev/", "etc/", "proc/", "run/", "sys/", "usr/", "var/", "work/"} {
		files = append(files, file{kind: tar.TypeDir, name: name, mode: 0o755})
	}
	files = append(files,
		file{kind: tar.TypeDir, name: "root/", mode: 0o700},
		file{kind: tar.TypeDir, name: "tmp/", mode: 0o1777},
		file{kind: tar.TypeReg, name: "etc/passwd", mode: 0o644, content: []byte(busyboxPasswd)},
		file{kind: tar.TypeReg, name: "etc/group", mode: 0o644, content: []byte(busyboxGroup)},
		file{kind: tar.TypeReg, name: "bin/busybox", mode: 0o755, content: binary},
		// Scripts name programs by any of these directories, as in "#!/usr/bin/env sh".
		file{kind: tar.TypeSymlink, name: "sbin", target: "bin", mode: 0o777},
		file{kind: tar.TypeSymlink, name: "usr/bin", target: "../bin", mode: 0o777},
		file{kind: tar.TypeSymlink, name: "usr/sbin", target: "../bin", mode: 0o777},
	)
	for _, applet := range applets {
		files = append(files, file{kind: tar.TypeSymlink, name: "bin/" + applet, target: "busybox", mode: 0o777})
	}

	if !slices.Contains(applets, "bash") {
		files = append(files, file{kind: tar.TypeReg, name: "bin/bash", mode: 0o755, content: []byte(busyboxBash)})
	}

	var layer bytes.Buffer
	archive := tar.NewWriter(&layer)
	for _, f := range files {
		header := &tar.Header{Typeflag: f.kind, Name: f.name, Linkname: f.target, Mode: f.mode, Size: int64(len(f.content)), ModTime: time.Unix(0, 0)}
		if err := archive.WriteHeader(header); err != nil {
			return nil, err
		}
		if _, err := archive.Write(f.content); err != nil {
			return nil, err
		}
	}
	if err := archive.Close(); err != nil {
		return nil, err
	}
	return layer.Bytes(), nil
}

// memoryStore holds one image.
type memoryStore struct {
	manifest v1.Hash
	blobs    map[v1.Hash][]byte
}

func (m *memoryStore) add(mediaType types.MediaType, content []byte) v1.Descriptor {
	sum := sha256.Sum256(content)
	digest := v1.Hash{Algorithm: "sha256", Hex: hex.EncodeToString(sum[:])}
	m.blobs[digest] = content
	return v1.Descriptor{MediaType: mediaType, Digest: digest, Size: int64(len(content))}
}

func (m *memoryStore) resolve(context.Context, string) (v1.Hash, error) { return m.manifest, nil }

func (m *memoryStore) openManifest(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	return m.openBlob(ctx, digest)
}

func (m *memoryStore) openBlob(_ context.Context, digest v1.Hash) (io.ReadCloser, error) {
	content, ok := m.blobs[digest]
	if !ok {
		return nil, fs.ErrNotExist
	}
	return io.NopCloser(bytes.NewReader(content)), nil
}
