package vms

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/devfleet"
	"github.com/bulkhead-fleet/bulkhead/internal/image"
)

const ctrImage = "localhost/busybox:bench"

func ctr(ctx context.Context, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, "ctr", slices.Concat([]string{"--address", devfleet.ContainerdAddress}, args)...)
}

// timeCtrRun gives each container a cgroup at the top, which runc removes, and not one below a parent that would stay.
// Now and then ctr loses the output of a command that ends at once. Such a try does not count.
func timeCtrRun(ctx context.Context) (took time.Duration, err error) {
	const tries = 5
	for range tries {
		id := "bulkhead-bench-" + rand.Text()
		took, err = timeProcess(ctr(ctx, slices.Concat([]string{"run", "--rm", "--cgroup", "/" + id, ctrImage, id}, greet)...))
		if !errors.Is(err, errSilent) {
			break
		}
	}
	return took, err
}

func timeCtrVersion(ctx context.Context) (time.Duration, error) {
	began := time.Now()
	err := ctr(ctx, "version").Run()
	return time.Since(began), err
}

// importBusybox has containerd unpack the very files that sessions get.
func importBusybox(ctx context.Context) error {
	layer, err := busyboxLayer(ctx)
	if err != nil {
		return err
	}
	var archive bytes.Buffer
	files := tar.NewWriter(&archive)
	for name, content := range map[string][]byte{
		"layer.tar":     layer,
		"config.json":   fmt.Appendf(nil, `{"os":"linux","architecture":%q,"rootfs":{"type":"layers","diff_ids":["sha256:%x"]}}`, runtime.GOARCH, sha256.Sum256(layer)),
		"manifest.json": fmt.Appendf(nil, `[{"Config":"config.json","RepoTags":[%q],"Layers":["layer.tar"]}]`, ctrImage),
	} {
		headerErr := files.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(content))})
		_, contentErr := files.Write(content)
		err = errors.Join(err, headerErr, contentErr)
	}
	if err := errors.Join(err, files.Close()); err != nil {
		return err
	}
	cmd := ctr(ctx, "images", "import", "-")
	cmd.Stdin = &archive
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("cannot import busybox into containerd: %w: %s", err, output)
	}
	return nil
}

func busyboxLayer(ctx context.Context) ([]byte, error) {
	if err := os.Setenv("BULKHEAD_ASSETS", devfleet.Assets); err != nil {
		return nil, err
	}
	pinned, err := image.Pin(ctx, busybox)
	if err != nil {
		return nil, err
	}
	opened, err := image.Open(ctx, pinned)
	if err != nil {
		return nil, err
	}
	var layer bytes.Buffer
	err = opened.Flatten(ctx, &layer)
	return layer.Bytes(), err
}
