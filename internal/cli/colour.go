package cli

import (
	"io"

	"github.com/bulkhead-fleet/bulkhead/api"
)

// A tint is a terminal's code for a colour. It only ever repeats what the words say.
type tint string

const (
	plain   tint = ""
	bad     tint = "31"
	good    tint = "32"
	notable tint = "33"
)

// tinted is a cell that has a colour.
type tinted struct {
	tint tint
	text string
}

func (t tinted) String() string { return t.text }

// stateTints has the states of every kind of thing, since they share their words.
var stateTints = map[string]tint{
	api.SessionRunning: good, api.NodeReady: good, api.ServerLeader: good, api.TokenActive: good,
	api.ArtifactClean: good, api.ArtifactApproved: good, "ok": good,

	api.SessionPending: notable, api.SessionPaused: notable, api.SessionStopping: notable, api.NodeDraining: notable,
	api.NodeDrained: notable, api.NodeReleasing: notable, api.NodeSuspended: notable, api.ServerCandidate: notable,
	api.ArtifactFlagged: notable, "warn": notable,

	api.SessionFailed: bad, api.SessionRevoked: bad, api.SessionLost: bad, api.NodeUnfit: bad,
	api.NodeUnreachable: bad, api.ArtifactRejected: bad, "fail": bad,
}

func stateCell(word string) tinted { return tinted{stateTints[word], word} }

func (p *page) paint(t tint, text string) string {
	if !p.colour || t == plain {
		return text
	}
	return "\x1b[" + string(t) + "m" + text + "\x1b[0m"
}

// coloured follows no-color.org.
func (a *app) coloured(stream io.Writer) bool {
	return a.takesEscapes(stream) && a.getenv("NO_COLOR") == ""
}

func (a *app) takesEscapes(stream io.Writer) bool {
	return isTerminal(stream) && a.getenv("TERM") != "" && a.getenv("TERM") != "dumb"
}
