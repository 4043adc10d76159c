package fleetfile

import (
	"fmt"
	"strings"
	"testing"
)

// normalized.json is what `bulkhead validate --json` made of fleet.yaml, with every default spelled out.
// So the two agree for as long as the file means what it did.
func TestSampleOfAFleetFile(t *testing.T) {
	written, writtenErr := Load("testdata/fleet.v1/fleet.yaml")
	meant, meantErr := Load("testdata/fleet.v1/normalized.json")
	if writtenErr != nil || meantErr != nil {
		t.Fatal(writtenErr, meantErr)
	}
	assertEqual(t, meant, written)
	assertEqual(t, []int{2, 3, 4}, []int{len(written.GetTenants()), len(written.GetDestinations()), len(written.GetPools())})
}

func TestAnUnknownVersionIsTheOnlyFault(t *testing.T) {
	for version, want := range map[string]string{
		"2":   "f:2: the file has version 2 and this release reads 1; upgrade Bulkhead",
		"v1":  "f:2: version: is not a version of the format; write 1, or remove the key",
		"[1]": "f:2: version: is not a version of the format; write 1, or remove the key",
		"0":   "f:2: version: is not a version of the format; write 1, or remove the key",
	} {
		_, err := Parse("f", strings.NewReader("regions: [north]\nversion: "+version+"\n"))
		assertEqual(t, want, fmt.Sprint(err))
	}
}
