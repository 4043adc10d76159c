package guestclient

import (
	"bytes"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

func TestItemsAreCheckedAndBounded(t *testing.T) {
	data := func(text string) []byte { return frame(guestproto.KindData, text) }
	stat := func(frames ...[]byte) (FileInfo, error) {
		return mockGuest(t, answering(join(append(frames, result("{}"))...))).StatFile(t.Context(), Path{Name: "f"})
	}
	if info, err := stat(data(`{"path":`), data("\"/f\"}\n")); err != nil || info.Path != "/f" {
		t.Errorf("an item in two frames gave %+v, %v", info, err)
	}
	for want, answer := range map[string][]byte{
		"ended early":    nil,
		"call ended":     data("{}\n{"),
		"malformed":      data("[]\n"),
		"over 1 items":   data("{}\n{}\n"),
		"over the limit": bytes.Repeat(data(strings.Repeat(" ", guestproto.MaxDataBytes)), 3),
	} {
		if _, err := stat(answer); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
