package cli

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

// A verdict is the answer of `policy check`.
type verdict struct {
	Allowed     bool   `json:"allowed"`
	Destination string `json:"destination"`
	Tool        string `json:"tool"`
	Credential  string `json:"credential"`
	Rule        string `json:"rule"`
	Message     string `json:"message"`
}

func (a *app) policyCommand() *cobra.Command {
	return noun("policy", "Ask what a fleet file lets sessions reach", a.policyCheckCommand())
}

func (a *app) policyCheckCommand() *cobra.Command {
	var (
		file, pool string
		subject    policy.Subject
		headers    []string
		bodyBytes  uint32
	)
	cmd := &cobra.Command{
		Use:   "check -f FILE --pool TENANT/POOL METHOD URL",
		Short: "Decide a request as the gateway would, offline",
		Long: "Decide a request as the gateway would, offline. The URL is taken as written, and its host is not resolved,\n" +
			"so private_ranges is not checked. For uninspected TCP, write CONNECT tcp://HOST:PORT.\n" +
			"Exits 0 if the request is allowed, 1 if it is denied, and 2 if there is no answer, as for a bad file.\n" +
			"With --json it prints allowed, destination, tool, credential, rule and message.",
		Example: `  bulkhead policy check -f fleet.yaml --pool acme/support --param ticket=41 GET https://tickets.example.test/tickets/41
  bulkhead policy check -f fleet.yaml --pool acme/support --user ana CONNECT tcp://db.example.test:5432`,
		Args:    takes("METHOD", "URL"),
		PreRunE: requires("file", "pool"),
		RunE: func(_ *cobra.Command, args []string) error {
			question, err := policy.ParseQuestion(strings.ToUpper(args[0]), args[1])
			if err != nil {
				return usageError{err}
			}
			if question.Request.Header, err = parseHeaders(headers); err != nil {
				return err
			}
			question.Request.ContentLength, subject.Now = int64(bodyBytes), time.Now()
			answer, err := a.decide(file, pool, subject, question)
			if err != nil {
				a.report(err)
				return exitStatus(exitUsage) // A script must not take a broken file for a denial.
			}
			if err := a.print(answer, answer.render); err != nil || answer.Allowed {
				return err
			}
			return exitStatus(exitFailure)
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&file, "file", "f", "", "the fleet `file`, or - for stdin")
	flags.StringVar(&pool, "pool", "", "the session's pool, as `TENANT/POOL`")
	flags.StringVar(&subject.User, "user", "", "whom the session acts for")
	flags.Var((*pairs)(&subject.Params), "param", "one of the session's params (repeatable)")
	flags.StringArrayVarP(&headers, "header", "H", nil, "a header of the request, as `'NAME: VALUE'` (repeatable)")
	flags.Uint32Var(&bodyBytes, "body-bytes", 0, "the request has a body of `N` bytes")
	return cmd
}

func parseHeaders(lines []string) (http.Header, error) {
	header := http.Header{}
	for _, line := range lines {
		name, value, found := strings.Cut(line, ":")
		switch {
		case !found || name == "":
			return nil, usagef("write --header as 'NAME: VALUE'")
		case strings.EqualFold(name, "Host") || strings.EqualFold(name, "Content-Length"):
			return nil, usagef("--header cannot set %s; give the host in the URL, and a length with --body-bytes", name)
		}
		header.Add(name, strings.TrimSpace(value))
	}
	return header, nil
}

// decide picks the destination by host and port, as the gate does, and asks it.
func (a *app) decide(file, poolName string, subject policy.Subject, question policy.Question) (verdict, error) {
	tenant, name, err := fleet.SplitPool(poolName)
	if err != nil {
		return verdict{}, err
	}
	spec, err := a.loadFleet(file)
	if err != nil {
		return verdict{}, err
	}
	i := slices.IndexFunc(spec.Pools, func(p *pb.Pool) bool { return p.Tenant == tenant && p.Name == name })
	if i < 0 {
		return verdict{}, fmt.Errorf("the file has no pool %s; name one that it declares", poolName)
	}
	tools := map[string][]string{}
	for _, grant := range spec.Pools[i].Tools {
		destination, tool, _ := strings.Cut(grant, "/")
		tools[destination] = append(tools[destination], tool)
	}

	var granted []string
	for _, d := range spec.Destinations {
		if d.Tenant != tenant || tools[d.Name] == nil {
			continue
		}
		compiled, err := policy.Compile(d)
		if err != nil {
			return verdict{}, err
		}
		if compiled.Port() != question.Origin.Port || !policy.HostMatches(compiled.Host(), question.Origin.Host) {
			granted = append(granted, d.Url)
			continue
		}
		subject.Tools = tools[d.Name]
		allowance, denial := compiled.Ask(subject, question)
		if denial != nil {
			return verdict{Destination: d.Name, Rule: denial.Rule, Message: denial.Message}, nil
		}
		return verdict{Allowed: true, Destination: d.Name, Tool: allowance.Tool, Credential: d.Credential.GetAs()}, nil
	}
	message := fmt.Sprintf("pool %s was granted nothing at %s", poolName, question.Origin)
	if len(granted) > 0 {
		message += ". It may reach: " + strings.Join(granted, ", ")
	}
	return verdict{Rule: policy.RuleHost, Message: message}, nil
}

func (v verdict) render(p *page) {
	switch {
	case !v.Allowed:
		p.tintedf(bad, "Denied by rule %s: %s", v.Rule, v.Message)
	case v.Credential != "":
		p.tintedf(good, "Allowed by %s/%s; the gateway adds its %s credential", v.Destination, v.Tool, v.Credential)
	default:
		p.tintedf(good, "Allowed by %s/%s", v.Destination, v.Tool)
	}
}
