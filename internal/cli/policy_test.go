package cli

import (
	"encoding/json"
	"testing"
)

const policyFile = `tenants: [{name: acme}, {name: globex}]
x-ours: &ours {tenant: acme, owner: team, purpose: Work}
destinations:
  - <<: *ours
    name: tickets
    url: https://tickets.test
    credential: {secret: token, as: bearer}
    tools:
      - {name: read, method: GET, path: "/tickets/{ticket}"}
      - {name: note, method: POST, path: /notes, max_request_bytes: 1KiB}
      - {name: list, method: GET, path: /tickets}
  - {<<: *ours, name: db, url: "tcp://db.test:5432", uninspected: true, tools: [{name: query, users: [ana]}]}
  - {<<: *ours, name: old, preset: npm, url: "https://old.test", expires: 2001-01-01}
  - {<<: *ours, name: payroll, preset: npm, url: "https://payroll.test"}
  - {<<: *ours, name: tickets, tenant: globex, preset: npm, url: "https://globex.test"}
pools:
  - {name: support, tenant: acme, sensitivity: internal, image: builtin:busybox, tools: [tickets/read, tickets/note, db/*, old/*]}
`

func TestPolicyCheck(t *testing.T) {
	s := newShell(t)
	s.write("fleet.yaml", policyFile)
	const check = "policy check -f fleet.yaml --pool acme/support --param ticket=41 "

	s.command(check + "get https://Tickets.test./tickets/41").exits(0).prints("Allowed by tickets/read; the gateway adds its bearer credential\n")
	s.command(check + "--user ana CONNECT tcp://db.test:5432").exits(0).prints("Allowed by db/query\n")
	s.command(check + "GET https://globex.test/a").exits(1).prints(
		"Denied by rule host: pool acme/support was granted nothing at https://globex.test. It may reach: tcp://db.test:5432, https://old.test, https://tickets.test\n")
	for request, rule := range map[string]string{
		"GET https://tickets.test/tickets":                        "tool",
		"GET https://tickets.test/tickets/42/../41":               "spelling",
		"-H X-Original-URL:/ GET https://tickets.test/tickets/41": "header",
		"--body-bytes 1025 POST https://tickets.test/notes":       "size",
		"CONNECT tcp://db.test:5432":                              "user",
		"GET https://old.test/left-pad":                           "expired",
	} {
		var got verdict
		must(t, json.Unmarshal([]byte(s.command(check+"--json "+request).exits(1).stdout.String()), &got))
		equal(t, got.Rule, rule)
	}

	s.command(check+"GET tickets.test/a").exits(2, "write https://HOST/PATH").prints("")
	s.command("policy check -f fleet.yaml --pool globex/support GET https://a.test").exits(2, "no pool globex/support")
	s.command("policy check -f - --pool acme/support GET https://a.test").input("pool: []").exits(2, "stdin:1: unknown key")
}
