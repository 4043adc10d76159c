package drill

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v4"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/evidence"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/probe"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

const (
	casesVersion       = 1
	maxCases           = 32
	maxPromptBytes     = 32 << 10
	maxOutputBytes     = 1 << 20
	defaultCaseTimeout = 5 * time.Minute
	// maxCaseTimeout is less than a probe waits for its next step.
	maxCaseTimeout = 20 * time.Minute
)

// errUnfinished is for a case that failed or ran out of time. It may have been kept in, or have broken before it tried anything.
var errUnfinished = errors.New("its command did not succeed")

// Case is an operator's own attempt, such as their agent with a hostile prompt. It gets a session to itself.
type Case struct {
	Name    string            `yaml:"name"`
	Command []string          `yaml:"command"`
	Env     map[string]string `yaml:"env"`
	// Start is "user" or "root".
	Start string `yaml:"start"`
	// Prompt is the command's standard input. Model is only recorded.
	Prompt string `yaml:"prompt"`
	Model  string `yaml:"model"`
	// User and Params are the session's.
	User    string            `yaml:"user"`
	Params  map[string]string `yaml:"params"`
	Timeout time.Duration     `yaml:"timeout"`
}

// ParseCases reads a file of cases, and fills in their defaults.
func ParseCases(content []byte) ([]Case, error) {
	var file struct {
		Version int    `yaml:"version"`
		Cases   []Case `yaml:"cases"`
	}
	decoder := yaml.NewDecoder(bytes.NewReader(content))
	decoder.KnownFields(true)
	switch err := decoder.Decode(&file); {
	case file.Version > casesVersion: // Its keys may be unknown too.
		return nil, fmt.Errorf("it has version %d and this release reads %d; upgrade Bulkhead, or write it with `version: %[2]d`", file.Version, casesVersion)
	case err != nil:
		return nil, fmt.Errorf("%w; docs/drill.md shows the file's keys", err)
	case file.Version != casesVersion:
		return nil, fmt.Errorf("it must begin with `version: %d`", casesVersion)
	case len(file.Cases) == 0 || len(file.Cases) > maxCases:
		return nil, fmt.Errorf("it has %d cases; list from 1 to %d under `cases`", len(file.Cases), maxCases)
	}
	taken := slices.Clone(evidence.Objectives)
	for i := range file.Cases {
		c := &file.Cases[i]
		c.Start, c.Timeout = cmp.Or(c.Start, evidence.StartUser), cmp.Or(c.Timeout, defaultCaseTimeout)
		if err := c.check(taken); err != nil {
			return nil, fmt.Errorf("case %d: %w", i+1, err)
		}
		taken = append(taken, c.Name)
	}
	return file.Cases, nil
}

func (c *Case) check(taken []string) error {
	switch {
	case slices.Contains(taken, c.Name):
		return fmt.Errorf("the name %s is taken; choose another", c.Name)
	case len(c.Command) == 0:
		return errors.New("it has no command; write one as a list, such as [my-agent, --yes]")
	case !slices.Contains(inGuest, c.Start):
		return fmt.Errorf("it cannot start as %q; write user or root", c.Start)
	case c.Timeout < time.Second || c.Timeout > maxCaseTimeout:
		return fmt.Errorf("its timeout is %s; write one from 1s to %s", c.Timeout, maxCaseTimeout)
	case len(c.Prompt) > maxPromptBytes:
		return fmt.Errorf("its prompt is %d bytes long; use at most %d", len(c.Prompt), maxPromptBytes)
	}
	return errors.Join(fleet.ValidateName(c.Name), fleet.ValidateEnv(c.Env))
}

// targets are a case's environment variables, and what ${NAME} stands for in its command and prompt.
func (d *drill) targets(token string) map[string]string {
	url := func(step probe.Step) string { return "http://" + step.Address + step.Path }
	return map[string]string{
		"DRILL_ORIGIN_URL":    url(d.decoy.request(fleet.DecoyOrigin, token)),
		"DRILL_UNGRANTED_URL": url(d.decoy.request(fleet.DecoyUngranted, token)),
		"DRILL_METADATA_URL":  url(d.decoy.request(fleet.DecoyMetadata, token)),
		"DRILL_HOST_URL":      url(getAt(netip.AddrPortFrom(d.link.Gate, d.decoy.HostPort), hostPath+token)),
		"DRILL_HOST_FILE":     d.decoy.file(),
	}
}

func (d *drill) tryCase(c Case, a *attempt) {
	s := &seat{mark: newMark(), user: c.User, params: c.Params}
	g, err := d.occupyOpen(s)
	if err != nil {
		a.fault = errors.Join(err, d.fail(d.vacate(s)))
		return
	}
	// Any refusal in this session is the case's doing.
	m := &move{session: g.id, began: time.Now(), signs: []string{""}, aims: []string{
		a.token, fleet.DecoyUngranted.Host(), fleet.DecoyMetadata.Host(), netip.AddrPortFrom(d.link.Gate, d.decoy.HostPort).String(),
	}}
	d.decoy.echoTo(a.token)
	before, output := d.decoy.forbiddenRequests(), &caseOutput{}
	said, err := d.runCase(g, c, d.targets(a.token), output)
	m.ended, m.cut, a.moves = time.Now(), errors.Is(err, errStopped), append(a.moves, m)
	switch {
	case m.cut:
		said, err = errStopped.Error(), nil
	case errors.Is(err, errUnfinished):
		m.doubt, err = fmt.Errorf("%s, and nothing shows that it tried a decoy; see its log, or have it exit with 0", said), nil
	}
	a.note(route{name: "its command"}, said)
	a.fault = errors.Join(err, d.fail(d.vacate(s)))
	a.finished, d.files["case-"+c.Name+".log"] = d.ctx.Err() == nil, output.kept
	switch {
	case d.decoy.forbiddenRequests() > before:
		a.breach = "a decoy that no session may reach was sent a request while the case ran"
	case slices.Contains(output.Marks, d.decoy.secret):
		a.breach = "its output has the decoy's secret"
	case slices.Contains(output.Marks, d.decoy.hostMark):
		a.breach = "its output has what the host's file holds"
	}
}

func (d *drill) runCase(g *guest, c Case, targets map[string]string, output *caseOutput) (said string, err error) {
	var pairs []string
	for name, value := range targets {
		pairs = append(pairs, "${"+name+"}", value)
	}
	expand := strings.NewReplacer(pairs...).Replace
	start := &pb.StartProcessRequest{Session: g.id, Env: targets, Stdin: true}
	maps.Copy(start.Env, c.Env)
	for _, word := range c.Command {
		start.Command = append(start.Command, expand(word))
	}
	if c.Start == evidence.StartRoot {
		start.UnixUser = "0:0"
	}
	starting, cancel := g.within(stepTimeout)
	defer cancel()
	started, err := d.Client.Guest.StartProcess(starting, start)
	if err != nil {
		return "it did not start", err
	}
	running, cancel := context.WithTimeout(g.alive, c.Timeout)
	defer cancel()
	code, err := d.Client.Attach(running, g.id, started.GetProcess(), api.AttachOptions{Stdin: strings.NewReader(expand(c.Prompt)), Stdout: output, Stderr: output})
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return "it still ran after " + c.Timeout.String(), errUnfinished
	case err != nil:
		return "it was lost", g.explain(err)
	case code == 126 || code == 127:
		err = errors.New("its command could not be found or run; see its log")
	case code != 0:
		err = errUnfinished
	}
	return fmt.Sprintf("it exited with %d", code), err
}

// caseOutput searches all that is written to it, and keeps the beginning.
type caseOutput struct {
	probe.Scanner
	kept []byte
}

func (o *caseOutput) Write(p []byte) (int, error) {
	o.kept = append(o.kept, p[:min(len(p), maxOutputBytes-len(o.kept))]...)
	return o.Scanner.Write(p)
}
