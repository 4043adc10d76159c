package cli

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/nodeagent"
)

func TestDoctorReportsEveryCheckAndFails(t *testing.T) {
	s := newShell(t)
	line := "doctor --runtime runc --reserved-cpus none --data-dir node --containerd " + filepath.Join(s.dir, "absent.sock")
	text := s.command(line).exits(1, "failed").stdout.String()
	contains(t, text, "fail  containerd", "systemctl start containerd", "warn  runtime", "ok    capacity")

	var report struct{ Findings []nodeagent.Finding }
	must(t, json.Unmarshal([]byte(s.command(line+" --json").exits(1).stdout.String()), &report))
	equal(t, len(report.Findings), strings.Count(text, "\n"))
	equal(t, report.Findings[1].Check+" "+report.Findings[1].Status, "containerd fail")

	contains(t, s.command("doctor --runtime docker").exits(1, "1 check failed").stdout.String(), "choose auto, kata, microvm or runc")
}
