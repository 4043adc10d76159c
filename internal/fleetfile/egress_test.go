package fleetfile

import (
	"strings"
	"testing"
	"time"
)

// The tests name its lines by number.
const egress = `tenants:
  - name: acme
x-ours: &ours {tenant: acme, owner: team}
destinations:
  - <<: *ours
    name: tickets
    url: https://tickets.test
    purpose: Work
    expires: 2030-01-31
    credential: {secret: key, as: header, header: x-api-key}
    tools:
      - name: read
        method: GET
        path: /t/{ticket}
        users: [ana]
        query:
          fields: "*"
          version: 010
        max_response_bytes: 64KiB
    expect:
      - allow: GET /t/41?version=010
        params: {ticket: 41}
        user: ana
      - {deny: "GET /t/42?version=010", params: {ticket: 41}, user: ana}
  - {<<: *ours, name: db, url: "tcp://db.test:5432", uninspected: true, purpose: Work}
  - {<<: *ours, name: repo, preset: github-read, repository: acme/app}
pools:
  - name: support
    tenant: acme
    sensitivity: internal
    image: builtin:busybox
    workload_api: true
    tools: [tickets/read, db/connect, repo/*]
`

func editEgress(old, updated string) string {
	if !strings.Contains(egress, old) {
		panic("the file lacks " + old)
	}
	return strings.Replace(egress, old, updated, 1)
}

var egressMistakes = map[string]struct{ text, want string }{
	"allowed example is denied": {editEgress("allow: GET /t/41", "allow: GET /t/42"), `f:21: destination acme/tickets: expect: "GET /t/42?version=010" should be allowed, but is denied by rule tool`},
	"denied example is allowed": {editEgress("/t/{ticket}", "/t/*"), `f:24: destination acme/tickets: expect: "GET /t/42?version=010" should be denied, but tool read allows it`},
	"mistyped example":          {editEgress(`deny: "GET`, `deny: "GTE`), `f:24: destination acme/tickets: expect: "GTE /t/42?version=010" is not a request`},
	"unknown key in an example": {editEgress("user: ana", "usr: ana"), `f:23: unknown key "usr" in an example; did you mean "user"?`},
	"override in the query":     {editEgress("fields:", "_method:"), `f:17: destination acme/tickets: tool read: query: the key "_method"`},
	"implied TCP":               {editEgress(" uninspected: true,", ""), `f:25: destination acme/db: url: tcp://db.test:5432 is TCP, in which no request is checked; use https, or add "uninspected: true"`},
	"unknown preset":            {editEgress("github-read", "github-raed"), `f:26: destination acme/repo: preset: "github-raed" is not known; did you mean "github-read"?`},
	"time without a zone":       {editEgress("2030-01-31", "2030-01-31 18:00"), `f:9: expires: "2030-01-31 18:00" is not a date`},
	"blank expiry":              {editEgress(" 2030-01-31", ""), `f:9: expires: has no value`},
	"blank limit":               {editEgress(" 64KiB", ""), `f:19: max_response_bytes: has no value`},
	"blank users":               {editEgress(" [ana]", ""), `f:15: users: has no value`},
	"decimal unit":              {editEgress("64KiB", "64KB"), `f:19: max_response_bytes: "64KB" is not a number of bytes`},
	"huge limit":                {editEgress("64KiB", "99999999TiB"), `f:19: max_response_bytes: "99999999TiB" is too large`},
}

func TestEgressKeysAreReadAndLoadBack(t *testing.T) {
	f := parsed(t, egress)
	tickets := f.Destinations[2]
	assertEqual(t, time.Date(2030, 1, 31, 0, 0, 0, 0, time.UTC), tickets.Expires.AsTime())
	assertEqual(t, uint64(64<<10), tickets.Tools[0].MaxResponseBytes)
	assertEqual(t, map[string]string{"fields": "*", "version": "010"}, tickets.Tools[0].Query)
	assertEqual(t, "X-Api-Key", tickets.Credential.Header)
	assertEqual(t, []string{"db/connect", "repo/fetch", "repo/fetch-refs", "tickets/read"}, f.Pools[0].Tools)
	assertEqual(t, true, f.Pools[0].WorkloadApi)
	assertJSONLoadsBack(t, f)
	assertEqual(t, f, parsed(t, editEgress("2030-01-31", "2030-01-31T01:00:00+01:00")))
	parsed(t, editEgress("2030-01-31", "2001-01-31")) // The examples of an expired destination still hold.
}

func TestEgressMistakesHaveTheirLine(t *testing.T) {
	for name, mistake := range egressMistakes {
		_, err := Parse("f", strings.NewReader(mistake.text))
		if err == nil || !strings.HasPrefix(err.Error(), mistake.want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%s: got %v\nwant only %s", name, err, mistake.want)
		}
	}
}
