package nomaddriver

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

// hostOnly are the variables that describe what a guest does not have.
var hostOnly = []string{"NOMAD_ALLOC_DIR", "NOMAD_SECRETS_DIR", "NOMAD_UNIX_ADDR"}

// admissionFor turns a task into the request for its session. Nothing here says who the tenant is:
// the servers take that from the identity.
func admissionFor(task *plugpb.Task) (*wire.AdmitTaskRequest, error) {
	config, err := decodeTaskConfig(task.GetConfig())
	if err != nil {
		return nil, err
	}
	if err := checkStanzas(task); err != nil {
		return nil, err
	}
	// Artifacts, templates and the group's other tasks all write in there, and the driver is root.
	alloc, err := os.OpenRoot(task.GetAllocDir())
	if err != nil {
		return nil, fmt.Errorf("cannot read the allocation's directory: %w", err)
	}
	defer alloc.Close()
	if err := checkNotRevoked(alloc, task.GetName()); err != nil {
		return nil, err
	}

	spec := &pb.SessionSpec{Pool: config.Pool, Command: config.argv(), Group: config.Group, User: config.User, Params: config.Params, Env: maps.Clone(task.GetEnv())}
	maps.DeleteFunc(spec.Env, func(name, _ string) bool { return isTokenVariable(name) || slices.Contains(hostOnly, name) })
	if spec.Files, err = localFiles(alloc, task.GetName()); err != nil {
		return nil, err
	}
	if err := checkNoTokens(spec, tokensOf(alloc, task)); err != nil {
		return nil, err
	}
	identity, err := readIdentity(alloc, task)
	if err != nil {
		return nil, err
	}
	return &wire.AdmitTaskRequest{
		TaskId: task.GetId(), Identity: identity, AllocId: task.GetAllocId(), TaskName: task.GetName(), NomadNodeId: task.GetNodeId(), Spec: spec,
	}, nil
}

// checkStanzas names all that a task asks for and a session cannot have.
func checkStanzas(task *plugpb.Task) error {
	var refusals []string
	refuse := func(asked bool, refusal string) {
		if asked {
			refusals = append(refusals, refusal)
		}
	}
	resources, dns := task.GetResources(), task.GetDns()
	hasPorts := slices.ContainsFunc(resources.GetAllocated().GetNetworks(), func(network *plugpb.Resources_Allocated_Ports) bool {
		return len(network.GetFixed())+len(network.GetDynamic()) > 0
	})
	refuse(len(task.GetMounts()) > 0, "volume_mount: a session shares no directory with its host; put the files in local/ or in the pool's image")
	refuse(len(task.GetDevices()) > 0, "device: a session gets none of its host's devices; remove the block")
	refuse(task.GetUser() != "", "user: the command runs as its image's user; remove it, or move it into the config block if it says whom the agent acts for")
	refuse(resources.GetLinux().GetCpus() != "", "cores: Bulkhead chooses a session's cores, by its pool; give the resources block a small cpu instead")
	refuse(task.GetNetwork().GetMode() != 0, "network mode: a session has a network of its own, which leads only to its pool's tools; remove the group's network block")
	refuse(hasPorts || len(resources.GetPorts()) > 0, "port: nothing can connect to a session from a network; remove the ports, or give the task a group of its own")
	refuse(len(dns.GetServers())+len(dns.GetSearches())+len(dns.GetOptions()) > 0, "dns: a session resolves only the destinations that its pool is granted; remove the block")
	if len(refusals) > 0 {
		return errors.New("the bulkhead driver cannot honour " + strings.Join(refusals, ". Nor "))
	}
	return nil
}
