package cli

import (
	"errors"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func addTenantLimitFlags(cmd *cobra.Command, limits *scheduler.TenantLimits) {
	*limits = scheduler.DefaultTenantLimits()
	flags := cmd.Flags()
	flags.Var((*positive)(&limits.CallsPerSecond), "tenant-call-rate", "how many calls a second each tenant's tokens may make")
	flags.Var((*positive)(&limits.OpenCalls), "tenant-open-calls", "how many calls and streams each tenant may have open")
	flags.Var((*positive)(&limits.StopsPerSecond), "tenant-stop-rate", "how many stops of one kind a second each of a tenant's roles may make, beyond its other calls")
	flags.Var((*byteSize)(&limits.RequestBytes), "tenant-request-size", "the largest request of a tenant, at most 8MiB")
	flags.Var((*byteSize)(&limits.BytesPerSecond), "tenant-byte-rate", "how much of each tenant's requests and uploads is read in a second")
}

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
