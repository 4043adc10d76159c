package image

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const (
	// maxManifests bounds the search through nested indexes.
	maxManifests = 32
	maxLayers    = 256
)

// layerTypes leaves out encrypted layers, artifacts, and foreign layers, which live at URLs of the image's choice.
var layerTypes = []types.MediaType{
	types.OCILayer, types.OCILayerZStd, types.OCIUncompressedLayer,
	types.DockerLayer, types.DockerUncompressedLayer, "application/vnd.docker.image.rootfs.diff.tar.zstd",
}

// manifest is an index, or an image's manifest if it has a config. Its verified content says
// which, not a media type that came beside it.
type manifest struct {
	SchemaVersion int             `json:"schemaVersion"`
	Manifests     []v1.Descriptor `json:"manifests"`
	Config        *v1.Descriptor  `json:"config"`
	Layers        []v1.Descriptor `json:"layers"`
}

func readManifest(ctx context.Context, source store, digest v1.Hash) (*manifest, error) {
	var m manifest
	err := readJSON(ctx, source.openManifest, digest, &m)
	switch {
	case err != nil:
	case m.SchemaVersion != 2:
		err = fmt.Errorf("it has schema version %d, not 2; push the image again with a current tool", m.SchemaVersion)
	case (m.Config == nil) == (len(m.Manifests) == 0):
		err = errors.New("it must be either an index or an image")
	}
	if err != nil {
		return nil, fmt.Errorf("manifest %s: %w", digest, err)
	}
	return &m, nil
}

func readJSON(ctx context.Context, open opener, digest v1.Hash, into any) error {
	document, err := readVerified(ctx, open, digest)
	if err != nil {
		return err
	}
	return json.Unmarshal(document, into)
}

// findHostImage searches from a manifest or index for an image that this host can run.
func findHostImage(ctx context.Context, source store, root v1.Hash) (*Image, error) {
	var others []string
	queue := []v1.Descriptor{{Digest: root}}
	for reads := 0; len(queue) > 0; {
		next := queue[0]
		queue = queue[1:]
		if next.Platform != nil && !isHost(*next.Platform) {
			// Build attestations sit in an index under the platform unknown/unknown.
			if next.Platform.OS != "unknown" {
				others = append(others, next.Platform.String())
			}
			continue
		}
		if reads++; reads > maxManifests {
			return nil, fmt.Errorf("none of its first %d manifests is an image for this host", maxManifests)
		}
		m, err := readManifest(ctx, source, next.Digest)
		if err != nil {
			return nil, err
		}
		if m.Config == nil {
			slices.SortStableFunc(m.Manifests, baselineFirst)
			queue = append(queue, m.Manifests...)
			continue
		}
		config, err := readConfig(ctx, source, *m.Config)
		if err != nil {
			return nil, err
		}
		if platform := (v1.Platform{OS: config.OS, Architecture: config.Architecture}); !isHost(platform) {
			others = append(others, cmp.Or(platform.String(), "no stated platform"))
			continue
		}
		return newImage(source, next.Digest, config.Config, m.Layers)
	}
	return nil, fmt.Errorf("it is built for [%s]; this host needs a build for linux/%s", list(others), runtime.GOARCH)
}

func isHost(p v1.Platform) bool {
	return p.OS == "linux" && p.Architecture == runtime.GOARCH
}

// baselineFirst prefers the variant that asks least of the CPU: amd64 before amd64/v3.
func baselineFirst(a, b v1.Descriptor) int {
	variant := func(d v1.Descriptor) string {
		if d.Platform == nil {
			return ""
		}
		return d.Platform.Variant
	}
	return cmp.Compare(variant(a), variant(b))
}

func readConfig(ctx context.Context, source store, descriptor v1.Descriptor) (*v1.ConfigFile, error) {
	if !descriptor.MediaType.IsConfig() {
		return nil, fmt.Errorf("it is not a container image: its config has type %.256q", descriptor.MediaType)
	}
	var config v1.ConfigFile
	if err := readJSON(ctx, source.openBlob, descriptor.Digest, &config); err != nil {
		return nil, fmt.Errorf("config %s: %w", descriptor.Digest, err)
	}
	return &config, nil
}

func newImage(source store, digest v1.Hash, config v1.Config, layers []v1.Descriptor) (*Image, error) {
	if len(layers) > maxLayers {
		return nil, fmt.Errorf("it has %d layers, and the limit is %d", len(layers), maxLayers)
	}
	room := int64(MaxBytes)
	for _, layer := range layers {
		switch {
		case len(layer.URLs) > 0 || !layer.MediaType.IsDistributable():
			return nil, fmt.Errorf("layer %s is foreign, and Bulkhead follows no URL in an image; push the layer itself", layer.Digest)
		case !slices.Contains(layerTypes, layer.MediaType):
			return nil, fmt.Errorf("layer %s has the unsupported type %.256q", layer.Digest, layer.MediaType)
		case layer.Size < 0 || layer.Size > room:
			return nil, fmt.Errorf("its layers must add up to at most %d bytes", int64(MaxBytes))
		}
		room -= layer.Size
	}
	return &Image{
		Digest: digest.String(),
		Config: Config{
			Entrypoint: config.Entrypoint,
			Cmd:        config.Cmd,
			Env:        config.Env,
			User:       config.User,
			Workdir:    config.WorkingDir,
		},
		store:  source,
		layers: layers,
		limits: limits{bytes: MaxBytes, entries: maxEntries, metadataBytes: maxMetadataBytes},
	}, nil
}
