package fleet

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

const maxNameLength = 63

var (
	namePattern  = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)
	nameRespelt  = strings.NewReplacer("_", "-", " ", "-", ".", "-")
	errEmptyName = errors.New("the name is empty; use lower-case letters, digits and hyphens")
)

// ValidateName checks the name of a tenant, pool, destination, tool, secret or node. A name is a
// lower-case DNS label, which makes it safe as a SPIFFE path segment and as a file name.
func ValidateName(name string) error {
	switch {
	case namePattern.MatchString(name):
		return nil
	case name == "":
		return errEmptyName
	case len(name) > maxNameLength:
		return fmt.Errorf("%s is too long for a name; use at most %d characters", spell.Quote(name), maxNameLength)
	}
	fix := "use lower-case letters, digits and inner hyphens"
	if like := strings.Trim(nameRespelt.Replace(strings.ToLower(name)), "-"); namePattern.MatchString(like) {
		fix += fmt.Sprintf(", as in %q", like)
	}
	return fmt.Errorf("%s is not a valid name; %s", spell.Quote(name), fix)
}

// SplitPool takes apart a pool's full name, "tenant/name".
func SplitPool(name string) (tenant, pool string, err error) {
	tenant, pool, ok := strings.Cut(name, "/")
	if !ok || tenant == "" || pool == "" || strings.Contains(pool, "/") {
		return "", "", fmt.Errorf("%s is not a pool's full name; write TENANT/POOL", spell.Quote(name))
	}
	for _, part := range []string{tenant, pool} {
		if err := ValidateName(part); err != nil {
			return "", "", err
		}
	}
	return tenant, pool, nil
}

// owned is a pool or a destination.
type owned interface {
	GetTenant() string
	GetName() string
}

func fullName[T owned](object T) string { return object.GetTenant() + "/" + object.GetName() }
