package record_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

func TestARecordIsReadBack(t *testing.T) {
	path, got := filepath.Join(t.TempDir(), "claim"), &wire.Claim{}
	if err := record.Load(path, got); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("loading an absent record: %v", err)
	}
	if err := record.Save(path, &wire.Claim{Version: record.Version, Tenant: "acme"}); err != nil {
		t.Fatal(err)
	}
	if err := record.Save(path, &wire.Claim{Tenant: "globex"}); err == nil {
		t.Error("a record without a version was saved")
	}
	if err := record.Load(path, got); err != nil || got.GetTenant() != "acme" {
		t.Errorf("loaded %v, %v", got, err)
	}
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("a record may hold a key, but its file is %v, %v", info, err)
	}
}

func TestAnUnreadableRecordSaysWhy(t *testing.T) {
	path := filepath.Join(t.TempDir(), "claim")
	for content, want := range map[string]string{"": "corrupt", "\x08\x01\x12\x09ac": "corrupt", "\x08\x02": "has version 2"} {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if err := record.Load(path, &wire.Claim{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("loading %q: got %v, want %q", content, err, want)
		}
	}
}
