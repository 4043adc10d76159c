package fleet

import (
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

// Sizes are counted in MiB.
const (
	mebibyte = 1
	gibibyte = 1 << 10
	tebibyte = 1 << 20
	maxSize  = 1 << 30
)

// canonicalUnits, largest first, are those that FormatSize writes.
var canonicalUnits = []struct {
	name string
	mib  int
}{{"TiB", tebibyte}, {"GiB", gibibyte}, {"MiB", mebibyte}}

var sizePattern = regexp.MustCompile(`^(\d{1,20}(?:\.\d{1,20})?)\p{Zs}*(?:([KMGTkmgt])([Ii]?)[Bb]?)?$`)

// ParseSize reads a size such as "128MiB", "128Mi", "128 MiB" or "1.5GiB", in any letter case.
// It refuses a bare number and decimal units such as "MB", which tools disagree about.
func ParseSize(s string) (mib int, err error) {
	match := sizePattern.FindStringSubmatch(strings.TrimSpace(s))
	if match == nil {
		return 0, fmt.Errorf("%s is not a size; write a number and a unit, such as 512MiB or 1.5GiB", spell.Quote(s))
	}
	number, prefix, binary := match[1], strings.ToUpper(match[2]), match[3] != ""
	switch {
	case prefix == "":
		return 0, fmt.Errorf("%s has no unit; write %s", spell.Quote(s), withUnit(number))
	case !binary:
		return 0, fmt.Errorf("%s is ambiguous, as its unit may count in 1000s or 1024s; write %s%siB", spell.Quote(s), number, prefix)
	}

	size, _ := new(big.Rat).SetString(number) // The pattern admits only decimals.
	kibPerUnit := int64(1) << (10 * strings.Index("KMGT", prefix))
	size.Mul(size, big.NewRat(kibPerUnit, 1024))
	switch {
	case size.Cmp(big.NewRat(maxSize, 1)) > 0:
		return 0, fmt.Errorf("%s is too large; write at most %s", spell.Quote(s), FormatSize(maxSize))
	case !size.IsInt():
		return 0, fmt.Errorf("%s is not a whole number of MiB; write %sMiB", spell.Quote(s), size.FloatString(0))
	}
	return int(size.Num().Int64()), nil
}

// withUnit offers the likely meanings of a bare number.
func withUnit(number string) string {
	const bytesPerMiB = 1 << 20
	if n, err := strconv.Atoi(number); err == nil && n%bytesPerMiB == 0 {
		return FormatSize(n / bytesPerMiB)
	}
	return fmt.Sprintf("%sMiB or %sGiB", number, number)
}

// FormatSize writes a size in the largest unit that divides it: "128MiB", "1536MiB", "2GiB".
func FormatSize(mib int) string {
	for _, unit := range canonicalUnits {
		if mib != 0 && mib%unit.mib == 0 {
			return strconv.Itoa(mib/unit.mib) + unit.name
		}
	}
	return "0MiB"
}

// storedSize reads what FormatSize wrote. It is apart from ParseSize, whose rules may tighten.
func storedSize(s string) (mib int, err error) {
	for _, unit := range canonicalUnits {
		if number, ok := strings.CutSuffix(s, unit.name); ok {
			if n, err := strconv.ParseUint(number, 10, 32); err == nil {
				return int(n) * unit.mib, nil
			}
		}
	}
	return 0, fmt.Errorf("%s is not a normalised size", spell.Quote(s))
}

// formatDuration drops the zero units that time.Duration prints: "1h", not "1h0m0s".
func formatDuration(d time.Duration) string {
	s := d.String()
	if strings.HasSuffix(s, "m0s") {
		s = strings.TrimSuffix(s, "0s")
	}
	if strings.HasSuffix(s, "h0m") {
		s = strings.TrimSuffix(s, "0m")
	}
	return s
}
