package fleetfile

import _ "embed"

// Schema is the JSON Schema of a fleet file, for editors. Parse has the last word, since a schema
// cannot follow references or compare fields. `make generate` writes it, by generate_test.go.
//
//go:embed fleet.schema.json
var Schema string
