package fleet

import (
	"maps"
	"math"
	"net/http"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

const (
	maxUsers     = 256
	maxQueryKeys = 64

	// connectTool is the tool of an uninspected destination that declares none.
	connectTool = "connect"
)

var (
	methods    = []string{"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
	pathExtras = []string{policy.AllowSpaces, policy.AllowUnicode}
	// writingMethods leaves out POST, by which many APIs search.
	writingMethods = []string{"PUT", "PATCH", "DELETE"}
)

func normalizeTools(at site, d *pb.Destination, uninspected bool) {
	if !at.field("tools").atMost(len(d.Tools), maxTools) {
		return
	}
	if uninspected && len(d.Tools) == 0 {
		d.Tools = []*pb.Tool{{Name: connectTool}}
	}
	seen := declared{}
	for i, tool := range d.Tools {
		at := at.object("tool", i, "", tool.Name)
		seen.once(at, tool.Name, declaredTwice)
		checkKnownFields(at, tool)
		checkName(at.field("name"), tool.Name)
		normalizeUsers(at.field("users"), tool.Users)
		if !uninspected {
			normalizeRequest(at, tool)
		} else if !proto.Equal(tool, &pb.Tool{Name: tool.Name, Users: tool.Users}) {
			at.failf("sets a rule that cannot be enforced on uninspected TCP; keep only name and users")
		}
	}
}

func normalizeUsers(at site, users []string) {
	if !at.atMost(len(users), maxUsers) {
		return
	}
	seen := declared{}
	for i, user := range users {
		if user == "" || user == "*" || user != strings.TrimSpace(user) || !isPlainText(user) {
			at.index(i).failf("%s is not a user; write one exactly as sessions name it, or remove users to allow all", spell.Quote(user))
		} else {
			seen.once(at.index(i), user, spell.Quote(user)+" is listed twice; remove one")
		}
	}
	slices.Sort(users)
}

func isPlainText(text string) bool {
	return len(text) <= maxTextBytes && utf8.ValidString(text) && !strings.ContainsFunc(text, unicode.IsControl)
}

// normalizeRequest covers the keys of a tool that describe an HTTP request.
func normalizeRequest(at site, tool *pb.Tool) {
	tool.Method = normalizeWord(at.field("method"), tool.Method, methods)
	switch at := at.field("path"); {
	case !at.require(tool.Path, "write a pattern such as /tickets/{ticket}, or /** for every path"):
	case len(tool.Path) > maxTextBytes:
		at.failf("%s is too long; use at most %d bytes", spell.Quote(tool.Path), maxTextBytes)
	default:
		if err := policy.ValidatePath(tool.Path); err != nil {
			at.failf("%s %v", spell.Quote(tool.Path), err)
		}
	}
	checkQuery(at.field("query"), tool.Query)
	if at := at.field("allow_in_path"); at.atMost(len(tool.AllowInPath), len(pathExtras)) {
		for i, word := range tool.AllowInPath {
			tool.AllowInPath[i] = normalizeWord(at.index(i), word, pathExtras)
		}
		slices.Sort(tool.AllowInPath)
		tool.AllowInPath = slices.Compact(tool.AllowInPath)
	}
	if tool.MaxRequestBytes > math.MaxInt64 || tool.MaxResponseBytes > math.MaxInt64 {
		at.failf("has a size limit that is too large; remove the key to have no limit")
	}
	if tool.Read && slices.Contains(writingMethods, tool.Method) {
		at.field("read").failf("does not apply to %s, which changes what it names; remove it, or change the method", spell.Quote(tool.Method))
	}
	if tool.Websocket && tool.Method != http.MethodGet {
		at.field("websocket").failf("does not apply to %s, as a WebSocket opens with GET; remove it, or change the method", spell.Quote(tool.Method))
	}
}

func checkQuery(at site, query map[string]string) {
	if !at.atMost(len(query), maxQueryKeys) {
		return
	}
	// Each key is checked alone first, so that its fault has its line.
	sound := true
	for _, key := range slices.Sorted(maps.Keys(query)) {
		if len(query[key]) > maxTextBytes {
			at.step(key).failf("the pattern of %s is too long; use at most %d bytes", spell.Quote(key), maxTextBytes)
		}
		sound = at.step(key).check(policy.ValidateQuery(map[string]string{key: query[key]})) && sound
	}
	if sound {
		at.check(policy.ValidateQuery(query))
	}
}
