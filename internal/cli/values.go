package cli

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/pflag"
	"google.golang.org/protobuf/types/known/timestamppb"
	"k8s.io/utils/cpuset"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

// pairs is a repeatable KEY=VALUE flag. Unlike pflag's maps it leaves commas and quotes in a value alone.
type pairs map[string]string

func (p *pairs) Set(text string) error {
	key, value, found := strings.Cut(text, "=")
	if !found || key == "" {
		return errors.New("write it as KEY=VALUE")
	}
	if !utf8.ValidString(text) {
		return errors.New("it is not UTF-8")
	}
	if earlier, repeated := (*p)[key]; repeated && earlier != value {
		return fmt.Errorf("%s was already given another value", key)
	}
	if *p == nil {
		*p = pairs{}
	}
	(*p)[key] = value
	return nil
}

func (*pairs) String() string { return "" }

func (*pairs) Type() string { return "KEY=VALUE" }

// size is a flag that counts MiB, and is written as in a fleet file.
type size uint32

func (s *size) Set(text string) error {
	mib, err := fleet.ParseSize(text)
	if err != nil {
		return err
	}
	if mib < 1 || int64(mib) > math.MaxUint32 {
		return errors.New("it is out of range")
	}
	*s = size(mib)
	return nil
}

func (s *size) String() string {
	if *s == 0 {
		return ""
	}
	return formatMiB(uint32(*s))
}

func (*size) Type() string { return "size" }

// byteSize is size for a value that counts bytes.
type byteSize int

func (b *byteSize) Set(text string) error {
	var mib size
	err := mib.Set(text)
	*b = byteSize(mib) << 20
	return err
}

func (b *byteSize) String() string { return formatMiB(uint32(*b >> 20)) }

func (*byteSize) Type() string { return "size" }

// positive is a flag that refuses zero, which could be read as none or as unlimited.
type positive int

func (p *positive) Set(text string) error {
	n, err := strconv.ParseInt(text, 10, 32)
	if err != nil || n < 1 {
		return errors.New("write a whole number from 1 to 2147483647")
	}
	*p = positive(n)
	return nil
}

func (p *positive) String() string { return strconv.Itoa(int(*p)) }

func (*positive) Type() string { return "N" }

// cpuList is a flag in the kernel's list syntax. It is nil until it is set, and empty for "none".
type cpuList []int

func (l *cpuList) Set(text string) error {
	if text == "none" {
		*l = []int{}
		return nil
	}
	set, err := cpuset.Parse(text)
	if err != nil || set.IsEmpty() {
		return errors.New("write CPU numbers and ranges, such as 0-3,8, or none")
	}
	*l = set.List()
	return nil
}

func (l *cpuList) String() string { return cpuset.New(*l...).String() }

func (*cpuList) Type() string { return "list" }

// rangeList is a flag that may be repeated, or list several ranges with commas.
type rangeList []netip.Prefix

func (l *rangeList) Set(text string) error {
	for one := range strings.FieldsSeq(strings.ReplaceAll(text, ",", " ")) {
		prefix, err := netip.ParsePrefix(one)
		if err != nil {
			return errors.New("write a CIDR range, such as 192.0.2.7/32")
		}
		*l = append(*l, prefix)
	}
	return nil
}

func (l *rangeList) String() string { return strings.Trim(fmt.Sprint(*l), "[]") }

func (*rangeList) Type() string { return "ranges" }

// hostList is a flag that gives names their addresses.
type hostList map[string][]netip.Addr

func (*hostList) String() string { return "" }

func (*hostList) Type() string { return "HOST=ADDRESS" }

func (h *hostList) Set(text string) error {
	name, number, _ := strings.Cut(text, "=")
	address, err := netip.ParseAddr(number)
	if err != nil {
		return errors.New("write it as HOST=ADDRESS, such as tickets.example.test=10.0.0.7")
	}
	if name, err = policy.NormalizeHost(name); err != nil {
		return fmt.Errorf("it %w", err)
	}
	if *h == nil {
		*h = hostList{}
	}
	(*h)[name] = append((*h)[name], address)
	return nil
}

// moment is a flag that takes a time, or how long ago.
type moment struct{ at **timestamppb.Timestamp }

func (m moment) Set(text string) error {
	at, err := time.Parse(time.RFC3339, text)
	if ago, durationErr := time.ParseDuration(daysInHours(text)); durationErr == nil && ago >= 0 {
		at, err = time.Now().Add(-ago), nil
	}
	if err != nil {
		return errors.New("write how long ago, such as 10m, 48h or 7d, or a time, such as 2026-01-31T09:00:00Z")
	}
	*m.at = timestamppb.New(at)
	return nil
}

func (moment) String() string { return "" }

func (moment) Type() string { return "time" }

// withDays lets a flag for a duration also take whole days.
type withDays struct{ pflag.Value }

func (d withDays) Set(text string) error {
	if d.Value.Set(daysInHours(text)) != nil {
		return errors.New("write a duration with its unit, such as 90s, 12h or 7d")
	}
	return nil
}

func daysInHours(text string) string {
	if number, inDays := strings.CutSuffix(text, "d"); inDays {
		if days, err := strconv.ParseUint(number, 10, 16); err == nil {
			return fmt.Sprintf("%dh", 24*days)
		}
	}
	return text
}
