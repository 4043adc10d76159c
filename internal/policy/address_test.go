package policy

import (
	"net/netip"
	"strings"
	"testing"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func listing(t *testing.T, ranges ...string) *Destination {
	t.Helper()
	d, err := Compile(&pb.Destination{Name: "tickets", Url: "https://a.test", PrivateRanges: ranges})
	if err != nil {
		t.Fatal(err)
	}
	return d
}

func checkAddresses(t *testing.T, d *Destination, alsoMetadata []netip.Prefix, rule, addresses string) {
	t.Helper()
	for address := range strings.FieldsSeq(addresses) {
		denial := d.CheckAddress(netip.MustParseAddr(address), alsoMetadata)
		wantRule(t, address, denial, rule)
		if denial != nil && strings.Contains(denial.Message, address) {
			t.Errorf("the denial shows the address: %v", denial)
		}
	}
}

const everyAddress = "0.0.0.0/1 128.0.0.0/1 ::/1 8000::/1"

func TestOnlyPublicAndListedAddressesAreDialled(t *testing.T) {
	const special = `0.0.0.0 0.1.2.3 127.0.0.1 127.255.255.255 10.0.0.1 172.16.0.0 172.31.255.255 192.168.1.1 169.254.1.1
		100.64.0.0 100.127.255.255 224.0.0.1 239.255.255.255 240.0.0.1 255.255.255.255 192.0.0.1 192.0.2.1 198.18.0.1 198.51.100.1 203.0.113.1
		:: ::1 fc00::1 fd12::1 fe80::1 fe80::1%eth0 fec0::1 ff02::1 100::1 2001:db8::1 3fff::1 5f00::1 2001:2::1
		::ffff:127.0.0.1 ::10.0.0.1 ::8.8.8.8 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::8.8.8.8 2002:7f00:1::1 2002:c0a8:101::
		2001:0:808:808::f5ff:fffe 2600::5efe:10.0.0.1 2600::200:5efe:10.0.0.1`
	checkAddresses(t, listing(t), nil, RuleAddress, special)
	checkAddresses(t, listing(t, strings.Fields(everyAddress)...), nil, "", special)
	checkAddresses(t, listing(t), nil, "", `8.8.8.8 9.255.255.255 11.0.0.0 172.15.255.255 172.32.0.0 100.63.255.255 100.128.0.0 223.255.255.255
		2600::1 2001:4860::1 ::ffff:8.8.8.8 64:ff9b::8.8.8.8 2002:808:808::1`)

	d := listing(t, "10.1.0.0/16", "fd12::/16")
	checkAddresses(t, d, nil, "", "10.1.2.3 ::ffff:10.1.2.3 64:ff9b::10.1.2.3 fd12::1")
	checkAddresses(t, d, nil, RuleAddress, "10.2.0.0 ::ffff:10.2.0.0 64:ff9b::10.2.0.0 fd13::1 127.0.0.1")
	wantRule(t, "the zero address", d.CheckAddress(netip.Addr{}, nil), RuleAddress)
}

func TestMetadataIsRefusedEvenIfListed(t *testing.T) {
	const clouds = `169.254.169.254 169.254.170.2 169.254.170.23 169.254.0.23 169.254.42.42 100.100.100.200 168.63.129.16 192.0.0.192
		fd00:ec2::254 fd00:ec2::23 fd20:ce::254 fd00:42::42 fd00:c1::a9fe:a9fe fd00:a9fe:a9fe::1 fe80::a9fe:a9fe%eth0
		::ffff:169.254.169.254 ::169.254.169.254 ::ffff:0:169.254.169.254 64:ff9b::169.254.169.254 64:ff9b::168.63.129.16
		64:ff9b:1::169.254.169.254 64:ff9b:1:a9fe:a9:fe00:: 64:ff9b:1:a9:fe:a9fe:: 64:ff9b:1:0:a9:fea9:fe00:0
		2002:a9fe:a9fe::1 2001:0:808:808::5601:5601 fe80::5efe:169.254.169.254`
	all := listing(t, strings.Fields(everyAddress)...)
	checkAddresses(t, listing(t), nil, RuleMetadata, clouds)
	checkAddresses(t, all, nil, RuleMetadata, clouds)

	decoy := prefixes("127.0.0.9/32", "fd12::9/128")
	checkAddresses(t, all, decoy, RuleMetadata, "127.0.0.9 ::ffff:127.0.0.9 64:ff9b::127.0.0.9 fd12::9")
	checkAddresses(t, all, decoy, "", "127.0.0.8 fd12::8")
}
