package image

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

var layerings = map[string]struct {
	layers []string
	want   string
}{
	"no layers":                              {nil, ""},
	"upper file wins":                        {[]string{"a=1 b=1", "a=2"}, "b=1 a=2"},
	"last entry of a layer wins":             {[]string{"a=1 a=2"}, "a=2"},
	"parents come first or are implied":      {[]string{"a/b/c=1 a/"}, "a/ a/b/ a/b/c=1"},
	"spellings of a path":                    {[]string{"./ ./a=1 /b=1 ../../c=1", "d/../a=2"}, "b=1 c=1 a=2"},
	"directories merge":                      {[]string{"d/ d/a=1", "d/ d/b=2"}, "d/ d/a=1 d/b=2"},
	"whiteout":                               {[]string{"a=1 b=1 d/e/f=1", ".wh.a .wh.d .wh.absent x/.wh.y"}, "b=1"},
	"whiteout spares its own layer":          {[]string{"d/old=1", "d/new=2 .wh.d"}, "d/ d/new=2"},
	"deleted directory comes back empty":     {[]string{"d/old=1", ".wh.d", "d/new=3"}, "d/ d/new=3"},
	"opaque directory":                       {[]string{"d/a=1 d/s/a=1 e=1", "d/s/b=2 d/.wh..wh..opq d/c=2"}, "d/ d/s/ e=1 d/s/b=2 d/c=2"},
	"opaque root":                            {[]string{"a=1", ".wh..wh..opq b=2"}, "b=2"},
	"directory replaced by a file":           {[]string{"d/s/a=1", "d=2"}, "d=2"},
	"directory replaced by a symlink":        {[]string{"d/a=1 e/a=1", "d->e d/.wh.a"}, "e/ e/a=1 d->e"},
	"directory replaced twice":               {[]string{"d/a=1", "d=2", "d/ d/b=3"}, "d/ d/b=3"},
	"symlink replaced by opaque directory":   {[]string{"e/a=1 d->e", "d/ d/.wh..wh..opq d/b=2"}, "d/ e/ e/a=1 d/b=2"},
	"symlink replaced by a file":             {[]string{"a=1 l->a", "l=2"}, "a=1 l=2"},
	"entry below a symlink":                  {[]string{"usr/lib/ lib->usr/lib", "lib/a=2"}, "usr/ usr/lib/ lib->usr/lib usr/lib/a=2"},
	"symlinks cannot leave the root":         {[]string{"d/up->../../.. d/abs->/e", "d/up/a=2 d/abs/b=2"}, "d/ e/ d/up->../../.. d/abs->/e a=2 e/b=2"},
	"hard link across layers":                {[]string{"z=1", "d/a=>./z"}, "d/ d/a=1 z=>d/a"},
	"hard link to a hard link":               {[]string{"a=1 b=>a", "c=>b"}, "a=1 b=>a c=>a"},
	"hard link outlives its target":          {[]string{"a=1 b=>a c=>a", ".wh.a"}, "b=1 c=>b"},
	"hard link keeps the replaced content":   {[]string{"a=1 b=>a", "a=2"}, "b=1 a=2"},
	"hard link out of an opaque directory":   {[]string{"d/a=1 b=>d/a", "d/.wh..wh..opq"}, "d/ b=1"},
	"hard link to a symlink":                 {[]string{"a->x", "b=>a"}, "a->x b=>a"},
	"hard link whose target is symlinked":    {[]string{"usr/a=1 l->usr", "z=>l/a"}, "usr/ usr/a=1 z=>usr/a l->usr"},
	"hard link that replaces a directory":    {[]string{"a=1 d/x=1", "d=>a"}, "a=1 d=>a"},
	"names longer than a plain tar header's": {[]string{long + "/" + long + "=1", "l->" + long}, long + "/ " + long + "/" + long + "=1 l->" + long},
}

var long = strings.Repeat("é", 127)

func TestFlatten(t *testing.T) {
	for name, c := range layerings {
		t.Run(name, func(t *testing.T) {
			if got := words(unpack(t, flatten(t, openImage(t, saveLayout(t, imageOf(t, c.layers...)))))); got != c.want {
				t.Errorf("got  %s\nwant %s", got, c.want)
			}
		})
	}
}

func TestFlattenedLayersMakeASoundDisk(t *testing.T) {
	for name, c := range layerings {
		t.Run(name, func(t *testing.T) {
			debugfs := makeDisk(t, openImage(t, saveLayout(t, imageOf(t, c.layers...))))
			inode := func(path string) string {
				return regexp.MustCompile(`Inode: \d+`).FindString(debugfs("stat " + path))
			}
			for _, m := range members(c.want) {
				var ok bool
				switch m.Typeflag {
				case tar.TypeReg:
					ok = debugfs("cat "+m.Name) == m.content
				case tar.TypeDir:
					ok = strings.Contains(debugfs("stat "+m.Name), "Type: directory")
				case tar.TypeSymlink:
					ok = strings.Contains(debugfs("stat "+m.Name), fmt.Sprintf("dest: %q", m.Linkname)) || debugfs("cat "+m.Name) == m.Linkname
				case tar.TypeLink:
					ok = inode(m.Name) != "" && inode(m.Name) == inode(m.Linkname)
				}
				if !ok {
					t.Errorf("want %s, got\n%s", words([]member{m}), debugfs("stat "+m.Name))
				}
			}
		})
	}
}

// tar2ext4 never sets the unused end of its inode bitmaps, even for an empty tar. That is the one
// finding of e2fsck that says nothing about the tar, and so the only one allowed.
var onlyPaddingIsUnset = regexp.MustCompile(
	`\Ae2fsck .*\n(Pass \d: .*\n){5}Padding at end of inode bitmap is not set\. Fix\? no\s+.* still has errors \*+\s+.* blocks\n\z`)

// makeDisk converts an image to ext4, has e2fsck check it, and returns a way to run debugfs on it.
func makeDisk(t *testing.T, img *Image) (debugfs func(request string) string) {
	t.Helper()
	e2fsck, debugfsPath := testkit.NeedCommand(t, "e2fsck"), testkit.NeedCommand(t, "debugfs")
	disk := must(os.Create(filepath.Join(t.TempDir(), "root.ext4")))
	defer disk.Close()
	check(t, tar2ext4.Convert(bytes.NewReader(flatten(t, img)), disk))
	fsck := exec.Command(e2fsck, "-f", "-n", disk.Name())
	fsck.Env = []string{"LC_ALL=C"}
	if report, err := fsck.CombinedOutput(); err != nil && !onlyPaddingIsUnset.Match(report) {
		t.Fatalf("e2fsck: %v\n%s", err, report)
	}
	return func(request string) string {
		return string(must(exec.Command(debugfsPath, "-R", request, disk.Name()).Output()))
	}
}

func TestFlattenKeepsAttributes(t *testing.T) {
	modified := time.Unix(0x6000_0000, 0)
	records := map[string]string{xattrRecord + "user.origin": "bin\x00ary", overlayRecord + "redirect": "/etc"}
	lower := pack(t, []member{
		{Header: tar.Header{Typeflag: tar.TypeXGlobalHeader, PAXRecords: map[string]string{"comment": "from git archive"}}},
		{Header: tar.Header{Typeflag: tar.TypeDir, Name: "./", Mode: 0o700}},
		{Header: tar.Header{Typeflag: tar.TypeDir, Name: "tmp/", Mode: 0o700}},
		{Header: tar.Header{Typeflag: tar.TypeDir, Name: "home/", Mode: 0o750, Uid: 7}},
		{Header: tar.Header{Typeflag: tar.TypeReg, Name: "first", Mode: 0o4751, Uid: 3_000_000, Gid: 42, ModTime: modified, PAXRecords: records}},
		{Header: tar.Header{Typeflag: tar.TypeLink, Name: "ping", Linkname: "first"}},
		{Header: tar.Header{Typeflag: tar.TypeChar, Name: "null", Mode: 0o666, Devmajor: 1, Devminor: 3}},
		{Header: tar.Header{Typeflag: tar.TypeFifo, Name: "fifo", Mode: 0o600}},
	})
	upper := pack(t, append(members(".wh.first home/file"), member{Header: tar.Header{Typeflag: tar.TypeDir, Name: "tmp/", Mode: 0o1777}}))
	debugfs := makeDisk(t, openImage(t, saveLayout(t, hostImage(plainLayer(lower), plainLayer(upper)))))

	for path, patterns := range map[string][]string{
		"/":    {`Mode: +0755`},
		"tmp":  {`Mode: +01777`},
		"home": {`Mode: +0750`, `User: +7 `},
		"ping": {`Mode: +04751`, `User: +3000000 `, `Group: +42 `, `mtime: 0x60000000`, `user.origin \(7\)`},
		"null": {`character special`, `number: 01:03`},
		"fifo": {`Type: FIFO`},
	} {
		stat := debugfs("stat " + path)
		for _, pattern := range patterns {
			if !regexp.MustCompile(pattern).MatchString(stat) {
				t.Errorf("%s does not match %q:\n%s", path, pattern, stat)
			}
		}
		if strings.Contains(stat, "trusted.overlay") {
			t.Errorf("%s kept an order to overlayfs:\n%s", path, stat)
		}
	}
}

func TestFlattenReadsEveryCompression(t *testing.T) {
	img := openImage(t, saveLayout(t, hostImage(
		plainLayer(pack(t, members("plain=1"))),
		compressedLayer(pack(t, members("gzip=2"))),
		compressedLayer(pack(t, members("zstd=3")), tarball.WithCompression(compression.ZStd), tarball.WithMediaType(types.OCILayerZStd)),
		plainLayer(nil),
	)))
	img.SpoolDir = t.TempDir()
	if got := words(unpack(t, flatten(t, img))); got != "plain=1 gzip=2 zstd=3" {
		t.Errorf("got %q", got)
	}
	if left := must(os.ReadDir(img.SpoolDir)); len(left) > 0 {
		t.Errorf("left %v behind", left)
	}
}

func TestFlattenRefusesBadLayers(t *testing.T) {
	of := func(words string) []byte { return pack(t, members(words)) }
	kilobyte := strings.Repeat("x", 1000)
	for name, c := range map[string]struct {
		layer []byte
		want  string
	}{
		"dangling hard link":       {of("a=>missing"), "missing or a directory"},
		"hard link to a directory": {of("d/ a=>d"), "missing or a directory"},
		"file as a parent":         {of("a=1 a/b=2"), `"/a" is not a directory`},
		"symlink loop":             {of("a->b b->a a/c=1"), "too many levels"},
		"empty symlink":            {of("a->"), "link's target"},
		"long name":                {of(strings.Repeat("n", 256)), "a name may have 255"},
		"long path":                {of(strings.Repeat(long+"/", 17)), "a path 4095"},
		"owner that wraps to root": {pack(t, []member{{Header: tar.Header{Name: "a", Uid: 1 << 32}}}), "out of range"},
		"unknown type":             {pack(t, []member{{Header: tar.Header{Name: "a", Typeflag: 'Z'}}}), "unsupported tar entry"},
		"cut inside a file":        {of("a=" + kilobyte)[:1000], "unexpected EOF"},
		"not a tar":                {[]byte(kilobyte), "invalid tar header"},
		"too much content":         {of(strings.Repeat("a="+strings.Repeat(kilobyte, 20)+" ", 6)), "100000 unpacked bytes"},
		"endless headers":          {bytes.Repeat(of("é")[:1024], 200), "100000 unpacked bytes"},
		"too many entries":         {of(strings.Repeat(".wh.a ", 51)), "50 entries"},
		"too many implied entries": {of(strings.Repeat("d/", 51)), "50 entries"},
		"too much metadata":        {of(strings.Repeat("a->"+kilobyte+" ", 11)), "10000 bytes of names"},
	} {
		t.Run(name, func(t *testing.T) {
			img := openImage(t, saveLayout(t, hostImage(compressedLayer(c.layer))))
			img.limits = limits{bytes: 100_000, entries: 50, metadataBytes: 10_000}
			wantError(t, img.Flatten(t.Context(), io.Discard), c.want)
		})
	}
}

func TestSparseFilesCountAtTheirFullSize(t *testing.T) {
	dir := t.TempDir()
	const size = 1 << 20
	check(t, os.WriteFile(filepath.Join(dir, "sparse"), []byte("head"), 0o600))
	check(t, os.Truncate(filepath.Join(dir, "sparse"), size))
	for _, format := range []string{"gnu", "pax"} {
		layer := must(exec.Command(testkit.NeedCommand(t, "tar"), "--sparse", "--format", format, "-cf", "-", "-C", dir, "sparse").Output())
		img := openImage(t, saveLayout(t, hostImage(plainLayer(layer))))
		if words(unpack(t, flatten(t, img))) != "sparse=head"+string(make([]byte, size-len("head"))) {
			t.Errorf("%s: the file did not come out whole", format)
		}
		img.limits.bytes = size / 2
		wantError(t, img.Flatten(t.Context(), io.Discard), "unpacked bytes")
	}
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestFlattenReportsAnUnfinishedTar(t *testing.T) {
	full := errors.New("disk full")
	small := openImage(t, saveLayout(t, imageOf(t, "a=1")))
	if err := small.Flatten(t.Context(), writerFunc(func([]byte) (int, error) { return 0, full })); !errors.Is(err, full) {
		t.Errorf("got %v, want the writer's error", err)
	}

	large := openImage(t, saveLayout(t, imageOf(t, "a="+strings.Repeat("x", 4*bufferBytes))))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err := large.Flatten(ctx, writerFunc(func(p []byte) (int, error) {
		cancel()
		return len(p), nil
	}))
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want context.Canceled", err)
	}
}
