package evidence

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/klauspost/compress/zstd"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

const testLimit = 4 << 20

type failer interface {
	Helper()
	Fatal(...any)
}

func must(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// encode makes a capture whose two files are both what write writes.
func encode(t failer, write func(*Encoder) error) (chunks []*pb.CaptureChunk) {
	manifest := &pb.CaptureManifest{Version: Version, Session: "s-1"}
	for _, name := range []string{Memory, Disk} {
		out := NewEncoder(context.Background(), name, func(chunk *pb.CaptureChunk) error {
			chunks = append(chunks, chunk)
			return nil
		})
		must(t, write(out))
		file, err := out.Finish()
		must(t, err)
		manifest.Files = append(manifest.Files, file)
	}
	return append(chunks, &pb.CaptureChunk{Kind: &pb.CaptureChunk_Manifest{Manifest: manifest}})
}

func extract(dir string, chunks []*pb.CaptureChunk, end error) (*pb.CaptureManifest, error) {
	return Extract(context.Background(), dir, "s-1", testLimit, func() (chunk *pb.CaptureChunk, _ error) {
		if len(chunks) == 0 {
			return nil, end
		}
		chunk, chunks = chunks[0], chunks[1:]
		return chunk, nil
	})
}

func TestFilesComeOutAsTheyWentIn(t *testing.T) {
	parent := t.TempDir()
	lengths := rapid.SampledFrom([]int{0, 1, blockBytes, blockBytes + 1, maxExtentBytes - 1, maxExtentBytes, maxExtentBytes + 7})
	rapid.Check(t, func(t *rapid.T) {
		pieces := rapid.SliceOfN(lengths, 0, 4).Draw(t, "data and holes in turn")
		var want []byte
		chunks := encode(t, func(out *Encoder) (err error) {
			want = nil
			for i, n := range pieces {
				if i%2 == 1 {
					want, err = append(want, make([]byte, n)...), errors.Join(err, out.Skip(uint64(n)))
					continue
				}
				data := bytes.Repeat([]byte{byte(i + 1)}, n)
				_, failure := out.Write(data)
				want, err = append(want, data...), errors.Join(err, failure)
			}
			return err
		})
		dir := filepath.Join(parent, rand.Text())
		manifest, err := extract(dir, chunks, io.EOF)
		must(t, err)
		got, err := os.ReadFile(filepath.Join(dir, Disk))
		must(t, errors.Join(err, os.RemoveAll(dir)))
		if sum := manifest.GetFiles()[1].GetSha256(); !bytes.Equal(got, want) || sum != fmt.Sprintf("%x", sha256.Sum256(want)) {
			t.Fatalf("got %d bytes with the digest %s, which is not the %d that went in", len(got), sum, len(want))
		}
	})
}

func TestZerosTakeNoRoom(t *testing.T) {
	chunks := encode(t, func(out *Encoder) error {
		_, zerosErr := out.Write(make([]byte, 8<<20))
		_, dataErr := io.WriteString(out, "marker")
		return errors.Join(zerosErr, dataErr, out.Skip(24<<20))
	})
	dir := t.TempDir()
	manifest, err := extract(dir, chunks, io.EOF)
	must(t, err)
	info, err := os.Stat(filepath.Join(dir, Memory))
	must(t, err)
	if blocks := info.Sys().(*syscall.Stat_t).Blocks; len(chunks) != 3 || info.Size() != 32<<20+6 || blocks*512 > 64<<10 || info.Mode() != 0o600 {
		t.Errorf("%d chunks made a file of %d bytes in %d blocks, with mode %s", len(chunks), info.Size(), blocks, info.Mode())
	}
	text, err := os.ReadFile(filepath.Join(dir, Manifest))
	saved := &pb.CaptureManifest{}
	if must(t, errors.Join(err, protojson.Unmarshal(text, saved))); !proto.Equal(saved, manifest) {
		t.Errorf("the manifest is saved as %s", text)
	}
	if _, err := extract(dir, chunks, io.EOF); err == nil || !strings.Contains(err.Error(), "is not empty") {
		t.Errorf("a second capture into the directory: got %v", err)
	}
	_, err = os.Stat(filepath.Join(dir, Memory))
	must(t, err)
}

func sample(t failer) []*pb.CaptureChunk {
	return encode(t, func(out *Encoder) error {
		_, err := out.Write(bytes.Repeat([]byte("x"), maxExtentBytes+1))
		return err
	})
}

// repeat returns an extent at so many offsets.
func repeat(chunk *pb.CaptureChunk, times, stride uint64) (chunks []*pb.CaptureChunk) {
	for i := range times {
		chunks = append(chunks, proto.CloneOf(chunk))
		chunks[i].GetExtent().Offset = i * stride
	}
	return chunks
}

func TestTheDiskIsNotFilled(t *testing.T) {
	testkit.NeedRoot(t)
	dir := t.TempDir()
	must(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprint("size=", spareDiskBytes+maxExtentBytes+64<<10)))
	t.Cleanup(func() { must(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
	_, err := extract(dir, sample(t), io.EOF)
	if left, _ := os.ReadDir(dir); err == nil || !strings.Contains(err.Error(), "less than 256 MiB left") || len(left) > 0 {
		t.Errorf("got %v and the files %v", err, left)
	}
}

func TestWhatIsNotWholeLeavesNothing(t *testing.T) {
	type chunks = []*pb.CaptureChunk
	frames, err := zstd.NewWriter(nil)
	must(t, err)
	manifest := func(c chunks) *pb.CaptureManifest { return c[len(c)-1].GetManifest() }
	change := func(do func(chunks)) func(chunks) chunks { return func(c chunks) chunks { do(c); return c } }
	for name, test := range map[string]struct {
		spoil func(chunks) chunks
		end   error
		want  string
	}{
		"no manifest":            {func(c chunks) chunks { return c[:len(c)-1] }, io.EOF, "ends before its manifest"},
		"a failure at the end":   {change(func(chunks) {}), errors.New("it was resumed"), "it was resumed"},
		"more after a manifest":  {func(c chunks) chunks { return append(c, c[0]) }, io.EOF, "goes on after"},
		"a lost extent":          {func(c chunks) chunks { return c[1:] }, io.EOF, "does not have the SHA-256"},
		"a repeated extent":      {func(c chunks) chunks { return slices.Insert(c, 0, c[0]) }, io.EOF, "out of order"},
		"other content":          {change(func(c chunks) { c[1].GetExtent().Zstd = frames.EncodeAll([]byte("y"), nil) }), io.EOF, "does not have the SHA-256"},
		"a broken frame":         {change(func(c chunks) { c[0].GetExtent().Zstd[9]++ }), io.EOF, "damaged"},
		"a frame that is a bomb": {change(func(c chunks) { c[0].GetExtent().Zstd = frames.EncodeAll(make([]byte, 4<<20), nil) }), io.EOF, "cannot be decompressed"},
		"frames that add up":     {change(func(c chunks) { c[0].GetExtent().Zstd = bytes.Repeat(c[0].GetExtent().GetZstd(), 100) }), io.EOF, "cannot be decompressed"},
		"more than the limit":    {func(c chunks) chunks { return repeat(c[0], 9, maxExtentBytes) }, io.EOF, "more than 4 MiB"},
		"a byte in each block":   {func(c chunks) chunks { return repeat(c[1], testLimit/blockBytes+1, blockBytes) }, io.EOF, "more than 4 MiB"},
		"a terminal's control":   {change(func(c chunks) { manifest(c).Image = "\u009b2J" }), io.EOF, "cannot be printed"},
		"a path":                 {change(func(c chunks) { c[0].GetExtent().File = "../escape" }), io.EOF, "does not know"},
		"an endless file":        {change(func(c chunks) { manifest(c).Files[0].Size = 1 << 62 }), io.EOF, "out of range"},
		"an unlisted file":       {change(func(c chunks) { manifest(c).Files = manifest(c).Files[1:] }), io.EOF, "does not list memory.raw"},
		"no files":               {func(c chunks) chunks { manifest(c).Files = nil; return c[len(c)-1:] }, io.EOF, "does not list"},
		"another session":        {change(func(c chunks) { manifest(c).Session = "s-2" }), io.EOF, `of session "s-2"`},
		"a later version":        {change(func(c chunks) { manifest(c).Version++ }), io.EOF, "has version 2"},
	} {
		parent := t.TempDir()
		_, err := extract(filepath.Join(parent, "out"), test.spoil(sample(t)), test.end)
		if left, _ := os.ReadDir(parent); err == nil || !strings.Contains(err.Error(), test.want) || len(left) > 0 {
			t.Errorf("%s: got %v and the files %v, want %q and none", name, err, left, test.want)
		}
	}
}
