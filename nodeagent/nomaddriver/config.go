package nomaddriver

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/hashicorp/go-msgpack/v2/codec"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

const defaultDataDir = "/var/lib/bulkhead/node"

// pluginConfig is the config block of the agent's plugin block.
type pluginConfig struct {
	DataDir string `codec:"data_dir"`
}

var pluginSchema = object(map[string]*plugpb.Schema{"data_dir": attribute("string")})

func decodePluginConfig(encoded []byte) (config pluginConfig, err error) {
	if err := decode(encoded, &config); err != nil {
		return config, fmt.Errorf("cannot read the plugin's config block: %w", err)
	}
	if config.DataDir = cmp.Or(config.DataDir, defaultDataDir); !filepath.IsAbs(config.DataDir) {
		return config, fmt.Errorf("data_dir %q is not absolute; give the --data-dir of this host's `bulkhead node run`", config.DataDir)
	}
	return config, nil
}

// taskConfig is a task's config block.
type taskConfig struct {
	Pool    string            `codec:"pool"`
	Command string            `codec:"command"`
	Args    []string          `codec:"args"`
	Group   string            `codec:"group"`
	User    string            `codec:"user"`
	Params  map[string]string `codec:"params"`
}

var taskSchema = object(map[string]*plugpb.Schema{
	"pool":    attribute("string"),
	"command": attribute("string"),
	"args":    attribute("list(string)"),
	"group":   attribute("string"),
	"user":    attribute("string"),
	// As a block, it may also be written as a map.
	"params": {Shape: &plugpb.Schema_Pairs{Pairs: &plugpb.Schema_Field{Name: "params", Type: "string"}}},
})

func decodeTaskConfig(encoded []byte) (config taskConfig, err error) {
	if err := decode(encoded, &config); err != nil {
		return config, fmt.Errorf("cannot read the task's config block: %w", err)
	}
	if config.Pool == "" {
		return config, errors.New(`the task's config block has no pool; add pool = "TENANT/NAME"`)
	}
	if _, _, err := fleet.SplitPool(config.Pool); err != nil {
		return config, fmt.Errorf("cannot use the pool in the task's config block: %w", err)
	}
	return config, nil
}

func (c taskConfig) argv() []string {
	if c.Command == "" {
		return c.Args
	}
	return append([]string{c.Command}, c.Args...)
}

// decode takes an attribute that is not set, which arrives as nil, for its zero value.
func decode(encoded []byte, into any) error {
	if len(encoded) == 0 {
		return nil
	}
	return codec.NewDecoderBytes(encoded, &codec.MsgpackHandle{}).Decode(into)
}

func object(members map[string]*plugpb.Schema) *plugpb.SchemaReply {
	return &plugpb.SchemaReply{Schema: &plugpb.Schema{Shape: &plugpb.Schema_Object_{Object: &plugpb.Schema_Object{Members: members}}}}
}

// attribute has the name of its member.
func attribute(hclType string) *plugpb.Schema {
	return &plugpb.Schema{Shape: &plugpb.Schema_Attribute{Attribute: &plugpb.Schema_Field{Type: hclType}}}
}
