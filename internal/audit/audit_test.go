package audit

import (
	"strings"
	"testing"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func TestPrintable(t *testing.T) {
	for text, want := range map[string]string{
		"plain, and naïve":      "plain, and naïve",
		"a\n{\"forged\":1}":     `a\u000a{"forged":1}`,
		"\x1b[2J\u009b":         `\u001b[2J\u009b`,
		"a\u202eb\u2028\xff":    `a\u202eb\u2028\ufffd`,
		strings.Repeat("é", 20): strings.Repeat("é", 12),
	} {
		if got := Printable(text, 25); got != want {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}

func FuzzClean(f *testing.F) {
	f.Add("acme/support", "\x1b]0;title\a\r\n\xc3")
	f.Add("a\x00/b", strings.Repeat("\n", 2000))
	f.Fuzz(func(t *testing.T, pool, text string) {
		event := &pb.AuditEvent{Pool: pool, Action: text, Subject: text, Reason: text, Details: map[string]string{text: text}}
		Clean(event)
		texts := []string{event.Pool, event.Tenant, event.Action, event.Subject, event.Reason}
		for key, value := range event.Details {
			texts = append(texts, key, value)
		}
		for _, text := range texts {
			if len(text) > maxTextBytes || !utf8.ValidString(text) || strings.ContainsFunc(text, unprintable) {
				t.Errorf("%q is not one short, printable line", text)
			}
		}
		again := proto.CloneOf(event)
		if Clean(again); !proto.Equal(again, event) {
			t.Errorf("cleaning changed a clean event from %v to %v", event, again)
		}
	})
}

func TestTraceID(t *testing.T) {
	const trace = "0af7651916cd43dd8448eb211c80319c"
	for parent, want := range map[string]string{
		"00-" + trace + "-b7ad6b7169203331-01":                   trace,
		"00-" + trace + "-b7ad6b7169203331-01\n":                 "",
		"00-" + trace + "-0000000000000000-01":                   "",
		"00-" + strings.Repeat("0", 32) + "-b7ad6b7169203331-01": "",
		trace: "",
	} {
		if got := TraceID(parent); got != want {
			t.Errorf("%q: got %q, want %q", parent, got, want)
		}
	}
}

func TestATokenGivenInPlaceOfANameIsHidden(t *testing.T) {
	const secret = "abcdefghijklmnopqrstuvwxyz"
	event := &pb.AuditEvent{Subject: "bh_" + secret, Reason: "leaked bhj_" + secret + " today", Details: map[string]string{"process": "bhs_" + secret}}
	if Clean(event); strings.Contains(event.String(), secret[:12]) || event.GetReason() != "leaked (token) today" {
		t.Errorf("got %v", event)
	}
}

func TestACommandLineInOneWordIsNotRecorded(t *testing.T) {
	if got := Program([]string{"curl -u me:hunter2", "x"}); got != "curl..." {
		t.Errorf("got %q", got)
	}
}
