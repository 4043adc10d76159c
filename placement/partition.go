package placement

import (
	"errors"
	"fmt"
)

// Sensitivity classifies a session's data. A node runs sessions of exactly its own sensitivity.
type Sensitivity string

// The sensitivities.
const (
	Public       Sensitivity = "public"
	Internal     Sensitivity = "internal"
	Confidential Sensitivity = "confidential"
	Restricted   Sensitivity = "restricted"
)

// Validate refuses an unknown sensitivity.
func (s Sensitivity) Validate() error {
	switch s {
	case Public, Internal, Confidential, Restricted:
		return nil
	}
	return fmt.Errorf("unknown sensitivity %q: use public, internal, confidential or restricted", string(s))
}

// The tenancies that are not a tenant's name.
const (
	// Shared nodes run any tenant's sessions side by side.
	Shared = "shared"
	// Claimable nodes belong to the first tenant placed there, until they are removed.
	Claimable = "claimable"
)

// Partition says which sessions a node may run.
type Partition struct {
	Sensitivity Sensitivity
	// Tenancy is Shared, Claimable or a tenant's name.
	Tenancy string
}

// Validate refuses an incomplete partition, and one that would mix tenants' sensitive data.
func (p Partition) Validate() error {
	if err := p.Sensitivity.Validate(); err != nil {
		return err
	}
	if p.Tenancy == "" {
		return errors.New("missing tenancy: use shared, claimable or a tenant's name")
	}
	if p.Tenancy == Shared && p.Sensitivity != Public && p.Sensitivity != Internal {
		return fmt.Errorf("a %s node cannot be shared: use claimable or a tenant's name", p.Sensitivity)
	}
	return nil
}

// String returns "sensitivity:tenancy".
func (p Partition) String() string {
	return string(p.Sensitivity) + ":" + p.Tenancy
}

func isTenant(name string) bool {
	return name != "" && name != Shared && name != Claimable
}
