package fleet

import (
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/bulkhead-fleet/bulkhead/api"
)

// A Shape is as much of a field's rules as can be told from its own value. Normalize holds all of them.
type Shape struct {
	Required bool
	// Words are the only values, in any letter case.
	Words []string
	// Pattern is a regular expression that means the same in Go and in JavaScript.
	Pattern string
	// Max bounds a number, or the length of a list.
	Max int
	// Default is nil if an absent value is empty, or depends on other fields.
	Default any
}

// binarySize is the part of sizePattern that ParseSize goes on to accept.
const binarySize = `^\d+(\.\d+)?\s*[KMGTkmgt][Ii][Bb]?$`

// ShapeOf takes a field of the Fleet message, or of one inside it. For a list, Words and Pattern are those of its items.
func ShapeOf(field protoreflect.FieldDescriptor) Shape {
	switch field.Name() {
	case "name", "tenant":
		return Shape{Required: true, Pattern: namePattern.String()}
	case "action":
		return Shape{Required: true, Words: tripwireActions}
	}
	return shapes[string(field.Parent().Name()+"."+field.Name())]
}

var shapes = map[string]Shape{
	"Tenant.nomad_namespaces": {Pattern: nomadNamespacePattern.String(), Max: maxNomadNamespaces},
	"Quota.memory":            {Pattern: binarySize},

	"Destination.owner":          {Required: true},
	"Destination.preset":         {Words: presetNames},
	"Destination.private_ranges": {Max: maxPrivateRanges},
	"Destination.tools":          {Max: maxTools},
	"Destination.expect":         {Max: maxExamples},
	"Credential.as":              {Words: credentialKinds},
	"Credential.secret":          {Pattern: namePattern.String()},
	"Credential.header":          {Pattern: headerName.String()},
	"Tool.method":                {Words: methods},
	"Tool.path":                  {Pattern: `^/`},
	"Tool.users":                 {Max: maxUsers},
	"Tool.allow_in_path":         {Words: pathExtras},

	"Pool.sensitivity":   {Required: true, Words: Sensitivities},
	"Pool.image":         {Required: true},
	"Pool.vcpus":         {Max: maxVCPUs, Default: defaultVCPUs},
	"Pool.memory":        {Pattern: binarySize, Default: defaultMemory},
	"Pool.disk":          {Pattern: binarySize, Default: defaultDisk},
	"Pool.cpu_isolation": {Words: isolations, Default: defaultIsolation},
	"Pool.overcommit":    {Max: maxOvercommit, Default: defaultOvercommit},
	"Pool.ttl":           {Default: formatDuration(defaultTTL)},
	"Pool.tools":         {Pattern: `^[^/]+/[^/]+$`, Max: maxGrants},
	"Pool.on_disconnect": {Words: onDisconnects, Default: api.OnDisconnectFreeze},
	"Pool.warm":          {Max: maxWarm},

	"ArtifactPolicy.paths":       {Required: true, Pattern: `^/`, Max: MaxArtifactPaths},
	"ArtifactPolicy.max_size":    {Pattern: binarySize, Default: defaultArtifactSize},
	"ArtifactPolicy.keep":        {Default: formatDuration(defaultKeep)},
	"Tripwires.pause_pool_after": {Max: maxPausePoolAfter},
	"CanaryTripwire.variable":    {Pattern: envNamePattern.String(), Default: defaultCanaryVariable},
}
