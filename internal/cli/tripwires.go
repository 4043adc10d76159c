package cli

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/spf13/pflag"

	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func webhookFlags(flags *pflag.FlagSet, url, secretFile *string) {
	flags.StringVar(url, "webhook-url", "", "the `URL` that each trip of a tripwire is posted to (default: none)")
	flags.StringVar(secretFile, "webhook-secret-file", "", "`file` that holds the key with which those posts are signed")
}

func readWebhookSecret(webhook *scheduler.Webhook, path string) error {
	secret, err := readOptional(path)
	if err != nil {
		return fmt.Errorf("cannot read the webhook's secret: %w", err)
	}
	webhook.Secret = bytes.TrimSpace(secret)
	return nil
}

func metadataFlag(flags *pflag.FlagSet, ranges *[]netip.Prefix) {
	flags.Var((*rangeList)(ranges), "metadata-range", "further CIDR `ranges` to treat as the well-known metadata addresses are")
}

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
