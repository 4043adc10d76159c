package nomad

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	nomadapi "github.com/hashicorp/nomad/api"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	audience         = "bulkhead"
	maxIdentityBytes = 16 << 10
	clockLeeway      = time.Minute
	identityFix      = `give the task an identity block with name = "bulkhead", aud = ["bulkhead"] and a ttl`
)

// claims are those of a workload identity. It names no node, and for a dispatched job names the parent.
type claims struct {
	jwt.Claims
	Namespace  string `json:"nomad_namespace"`
	Allocation string `json:"nomad_allocation_id"`
	Task       string `json:"nomad_task"`
}

// Identify returns the task that a node asks a session for. It takes nothing on that node's word:
// Nomad must have signed the identity, and must say that the allocation is live, is on this node, and
// asks for this session. The error has a code for the driver.
func (c *Client) Identify(ctx context.Context, node string, request *wire.AdmitTaskRequest) (*pb.NomadTask, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	signed, err := c.verify(ctx, request.GetIdentity())
	if err != nil {
		return nil, err
	}
	if signed.Allocation != request.GetAllocId() || signed.Task != request.GetTaskName() {
		return nil, denied("the workload identity is another task's; %s", identityFix)
	}
	options, err := c.query(ctx, signed.Namespace)
	if err != nil {
		return nil, unanswered(err)
	}
	alloc, _, err := c.api.Allocations().Info(signed.Allocation, options)
	if isNotFound(err, "alloc") {
		return nil, denied("Nomad has no allocation %s, or hides it from the servers' token, which needs read-job in namespace %q", signed.Allocation, signed.Namespace)
	}
	if err != nil {
		return nil, unanswered(err)
	}
	host, _, err := c.api.Nodes().Info(alloc.NodeID, options)
	if err != nil {
		return nil, unanswered(err)
	}
	task := taskOf(alloc, signed.Task)
	switch {
	case alloc.NodeID != request.GetNomadNodeId() || nodeOf(host.Drivers) != node:
		return nil, denied("Nomad does not have allocation %s on node %s; the plugin's data_dir must be that of its own host's node", alloc.ID, node)
	case alloc.DesiredStatus != nomadapi.AllocDesiredStatusRun || hasEnded(alloc.ClientStatus):
		return nil, denied("allocation %s has been stopped, or has ended", alloc.ID)
	case alloc.Namespace != signed.Namespace || task == nil || task.Driver != driverName:
		return nil, denied("allocation %s has no task %q with the driver %q", alloc.ID, signed.Task, driverName)
	}
	if field := departure(request.GetSpec(), task.Config); field != "" {
		return nil, denied("the session's %s is not what the task's config says", field)
	}
	if stanzas := secretStanzas(task, request.GetSpec().GetFiles()); len(stanzas) > 0 {
		return nil, transport.Errorf(connect.CodeInvalidArgument,
			"Nomad's secrets stay out of a session, and the task %s; remove that, and give the pool a destination with a credential", strings.Join(stanzas, ", and "))
	}
	return &pb.NomadTask{
		Namespace: signed.Namespace, Job: alloc.JobID, JobIndex: valueOf(alloc.Job.JobModifyIndex),
		Allocation: alloc.ID, Task: signed.Task, TaskId: request.GetTaskId(),
	}, nil
}

// verify quotes nothing of a token, which may be some other secret.
func (c *Client) verify(ctx context.Context, identity string) (*claims, error) {
	if identity == "" || len(identity) > maxIdentityBytes {
		return nil, denied("the task has no workload identity; %s", identityFix)
	}
	token, err := jwt.ParseSigned(identity, []jose.SignatureAlgorithm{jose.RS256})
	if err != nil {
		return nil, denied("the workload identity is not a JWT that is signed with RS256; %s", identityFix)
	}
	key, err := c.keys.find(ctx, token.Headers[0].KeyID)
	if err != nil {
		return nil, unanswered(err)
	}
	signed := &claims{}
	if key == nil || token.Claims(key, signed) != nil {
		return nil, denied("the workload identity is not signed by the Nomad that the servers' --nomad-addr names")
	}
	switch err := signed.ValidateWithLeeway(jwt.Expected{AnyAudience: jwt.Audience{audience}}, clockLeeway); {
	case errors.Is(err, jwt.ErrInvalidAudience):
		return nil, denied("the workload identity is for another audience; %s", identityFix)
	case signed.Expiry == nil:
		return nil, denied("the workload identity never expires; %s", identityFix)
	case err != nil:
		return nil, denied("the workload identity has expired, or is not valid yet; check the clocks of Nomad's servers and Bulkhead's")
	case signed.Namespace == "" || signed.Allocation == "" || signed.Task == "":
		return nil, denied("the workload identity is not a task's; %s", identityFix)
	}
	return signed, nil
}

func taskOf(alloc *nomadapi.Allocation, name string) *nomadapi.Task {
	if alloc.Job == nil {
		return nil
	}
	for _, group := range alloc.Job.TaskGroups {
		at := slices.IndexFunc(group.Tasks, func(task *nomadapi.Task) bool { return task.Name == name })
		if valueOf(group.Name) == alloc.TaskGroup && at >= 0 {
			return group.Tasks[at]
		}
	}
	return nil
}

// nodeOf returns the node that a Nomad client says its host is, or "".
func nodeOf(drivers map[string]*nomadapi.DriverInfo) string {
	if driver := drivers[driverName]; driver != nil {
		return driver.Attributes[nodeAttribute]
	}
	return ""
}

// endings are the client statuses from which an allocation never runs again. "unknown" is not one.
var endings = []string{nomadapi.AllocClientStatusComplete, nomadapi.AllocClientStatusFailed, nomadapi.AllocClientStatusLost}

func hasEnded(clientStatus string) bool { return slices.Contains(endings, clientStatus) }

func valueOf[T any](pointer *T) (value T) {
	if pointer != nil {
		value = *pointer
	}
	return value
}

func denied(format string, args ...any) error {
	return transport.Errorf(connect.CodePermissionDenied, format, args...)
}

// Unanswered is in the error for a question that Nomad did not answer. Its own text is fit for a
// job's author; the cause, which names the servers' addresses and files, is for their log.
type Unanswered struct{ Cause error }

func (u Unanswered) Error() string {
	what := "did not answer"
	if response, ok := errors.AsType[nomadapi.UnexpectedResponseError](u.Cause); ok {
		what = fmt.Sprint("answered with status ", response.StatusCode())
	}
	return "cannot check the task: Nomad " + what + "; the log of Bulkhead's leader says more"
}

// unanswered is not Unavailable, which would send the driver to other servers that can do no better.
func unanswered(cause error) error {
	return connect.NewError(connect.CodeFailedPrecondition, Unanswered{cause})
}
