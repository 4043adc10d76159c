package capture

import (
	"bufio"
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/protobuf/encoding/protodelim"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/evidence"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestSampleOfKeptEvidence(t *testing.T) {
	testkit.Samples(t, "evidence", evidence.Version, func(t *testing.T, dir string) {
		machine := newStandIn(t)
		clear(machine.ram[:len(machine.ram)-4]) // That keeps the sample small.
		must(t, open(t, Config{Dir: dir}).Keep(t.Context(), machine, assignment("s-1")))
	}, func(t *testing.T, dir string) {
		s := open(t, Config{Dir: dir})
		if kept := s.find("s-1"); kept.GetEvidence().GetPool() != "acme/main" || len(kept.GetFiles()) != 2 {
			t.Errorf("the record is %v", kept)
		}
		file, err := os.Open(s.path("s-1", chunksSuffix))
		must(t, err)
		defer file.Close()
		chunks, extracted := bufio.NewReader(file), t.TempDir()
		_, err = evidence.Extract(t.Context(), extracted, "s-1", 16<<20, func() (*pb.CaptureChunk, error) {
			chunk := &pb.CaptureChunk{}
			return chunk, protodelim.UnmarshalFrom(chunks, chunk)
		})
		must(t, err)
		for name, want := range map[string]string{evidence.Disk: "on the disk", evidence.Memory: "last"} {
			content, err := os.ReadFile(filepath.Join(extracted, name))
			must(t, err)
			if got := bytes.Trim(content, "\x00"); string(got) != want {
				t.Errorf("%s has %.40q, want %q", name, got, want)
			}
		}
	})
}
