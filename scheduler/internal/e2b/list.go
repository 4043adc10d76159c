package e2b

import (
	"cmp"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

const maxListed = 1000

var listParameters = []string{"metadata", "state", "template", "startedAfter", "order", "limit", "nextToken"}

// listQuery is a request for sessions, and the one filter that the fleet does not have.
type listQuery struct {
	*pb.ListSessionsRequest
	startedAfter time.Time
}

func parseListQuery(query url.Values, caller harness) (parsed listQuery, err error) {
	filter := &pb.SessionFilter{}
	parsed.ListSessionsRequest = &pb.ListSessionsRequest{Filter: filter, PageToken: query.Get("nextToken")}
	if filter.Labels, err = parseMetadata(query.Get("metadata")); err != nil {
		return listQuery{}, invalid("cannot read the metadata to filter by: %w", err)
	}
	if filter.States, err = parseStates(cmp.Or(query.Get("state"), stateRunning+","+statePaused)); err != nil {
		return listQuery{}, err
	}
	if query.Has("template") {
		if filter.Pool, err = caller.poolOf(query.Get("template")); err != nil {
			return listQuery{}, invalid("%s", messageOf(err))
		}
	}
	if query.Has("startedAfter") {
		if parsed.startedAfter, err = time.Parse(time.RFC3339, query.Get("startedAfter")); err != nil {
			return listQuery{}, invalid("cannot read startedAfter; write it as 2030-01-31T12:00:00Z")
		}
	}
	order := cmp.Or(query.Get("order"), "desc")
	if parsed.NewestFirst = order == "desc"; !parsed.NewestFirst && order != "asc" {
		return listQuery{}, invalid("the order is asc or desc, not %.16q", order)
	}
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), "100"))
	if err != nil || limit < 1 || limit > maxListed {
		return listQuery{}, invalid("the limit is a number from 1 to %d", maxListed)
	}
	parsed.PageSize = uint32(limit)
	return parsed, nil
}

// parseMetadata reads a query within the query, whose names and values the SDKs have escaped once more.
func parseMetadata(text string) (map[string]string, error) {
	pairs, err := url.ParseQuery(text)
	if err != nil {
		return nil, err
	}
	labels := map[string]string{}
	for name, values := range pairs {
		name, nameErr := url.PathUnescape(name)
		value, valueErr := url.PathUnescape(values[0])
		if err := cmp.Or(nameErr, valueErr); err != nil {
			return nil, err
		}
		labels[name] = value
	}
	return labels, nil
}

func parseStates(text string) (states []string, _ error) {
	for word := range strings.SplitSeq(text, ",") {
		switch word {
		case stateRunning:
			states = append(states, api.SessionRunning, api.SessionParked)
		case statePaused:
			states = append(states, api.SessionPaused)
		default:
			return nil, invalid("a sandbox's state is running or paused, not %.16q", word)
		}
	}
	return states, nil
}

// list asks for as many pages as it takes to fill its own.
func (e *endpoint) list(w http.ResponseWriter, r *http.Request, caller harness) error {
	query, err := parseListQuery(r.URL.Query(), caller)
	if err != nil {
		return err
	}
	listed := []sandbox{}
	for more := true; more; more = query.PageSize > 0 && query.PageToken != "" {
		page, err := e.fleet.Sessions.ListSessions(r.Context(), query.ListSessionsRequest)
		if err != nil {
			return err
		}
		for _, session := range page.GetSessions() {
			if described := describe(session); isSandbox(session) && !described.StartedAt.Before(query.startedAfter) {
				listed = append(listed, described)
				query.PageSize--
			}
		}
		query.PageToken = page.GetNextPageToken()
	}
	if query.PageToken != "" {
		w.Header().Set("X-Next-Token", query.PageToken)
	}
	reply(w, http.StatusOK, listed)
	return nil
}
