package nomaddriver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/release"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

const driverName = "bulkhead"

var capabilities = &plugpb.CapabilitiesReply{Capabilities: &plugpb.Capabilities{
	Signals: true, Exec: true, Filesystem: plugpb.Filesystem_FILESYSTEM_IMAGE, NetworkModes: []int32{0}, Mounts: plugpb.Mounts_MOUNTS_NONE,
}}

func introduction() *plugpb.Introduction {
	// An agent does not start if a plugin's version is not a semantic one.
	version := "v" + release.Version()
	return &plugpb.Introduction{Kind: plugpb.Kind_KIND_DRIVER, ApiVersions: []string{"v0.1.0"}, Version: version, Name: driverName}
}

// driver is safe for concurrent use.
type driver struct {
	node        node
	progressDir string
	log         zerolog.Logger
	events      chan *plugpb.Event
	// roomChanged asks for a fingerprint before the next is due.
	roomChanged chan struct{}

	mu sync.Mutex
	// mhz is the speed that Nomad takes one of the host's CPUs to have.
	mhz   float64
	tasks map[string]*task
}

func newDriver(progressDir string, log zerolog.Logger) *driver {
	return &driver{
		node: node{dataDir: defaultDataDir}, progressDir: progressDir, log: log,
		events: make(chan *plugpb.Event, maxQueuedEvents), roomChanged: make(chan struct{}, 1),
		tasks: map[string]*task{},
	}
}

// configure touches nothing on the host, since Nomad also calls it only to check the configuration.
func (d *driver) configure(_ context.Context, request *plugpb.ConfigureRequest) (*plugpb.Empty, error) {
	config, err := decodePluginConfig(request.GetConfig())
	if err != nil {
		return nil, err
	}
	d.node.moveTo(config.DataDir)
	if cpus := request.GetAgent().GetHost().GetTopology().GetCpus(); len(cpus) > 0 {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.mhz = float64(cmp.Or(cpus[0].GetMaxMhz(), cpus[0].GetBaseMhz(), cpus[0].GetGuessedMhz()))
	}
	return &plugpb.Empty{}, nil
}

func (d *driver) task(id string) (*task, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if t := d.tasks[id]; t != nil {
		return t, nil
	}
	return nil, fmt.Errorf("task %s is not running on this client; see `nomad alloc status`", id)
}

// messageOf leaves out the code that Connect puts before a server's words.
func messageOf(err error) string {
	if failure, ok := errors.AsType[*connect.Error](err); ok {
		return failure.Message()
	}
	return err.Error()
}
