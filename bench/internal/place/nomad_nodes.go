package place

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"

	"github.com/hashicorp/go-msgpack/v2/codec"
	"golang.org/x/sync/errgroup"
)

const (
	registrars = 16
	// plainRPC is the first byte of a connection that speaks net/rpc in msgpack.
	plainRPC = 0x01
	coreMHz  = 2500
)

type object = map[string]any

// registerNomadNodes speaks to the server's RPC port, since its HTTP API cannot register a node.
func registerNomadNodes(ctx context.Context, address, version string, count int) error {
	var group errgroup.Group
	for first := range registrars {
		group.Go(func() error {
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
			if err != nil {
				return err
			}
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
			out := bufio.NewWriter(conn)
			encoder, decoder := codec.NewEncoder(out, &codec.MsgpackHandle{}), codec.NewDecoder(bufio.NewReader(conn), &codec.MsgpackHandle{})
			err = out.WriteByte(plainRPC)
			for i := first; i < count && err == nil; i += registrars {
				var header struct{ Error string }
				err = errors.Join(
					encoder.Encode(object{"ServiceMethod": "Node.Register", "Seq": i}),
					encoder.Encode(object{"Region": "global", "Node": nomadNode(i, version)}),
					out.Flush(), decoder.Decode(&header), decoder.Decode(&struct{}{}),
				)
				if header.Error != "" {
					return fmt.Errorf("cannot register a node: %s", header.Error)
				}
			}
			return err
		})
	}
	return group.Wait()
}

// nomadNode describes its CPUs twice: 1.6 reads Cpu, and later releases Processors.
func nomadNode(i int, version string) object {
	var cores []object
	for id := range coresPerNode {
		cores = append(cores, object{"ID": id, "Grade": true, "BaseSpeed": coreMHz})
	}
	return object{
		"ID": newUUID(), "SecretID": newUUID(), "Name": fmt.Sprintf("node-%04d", i), "Datacenter": "dc1", "NodePool": "default", "Status": "ready",
		"Attributes": object{"kernel.name": "linux", "cpu.arch": "amd64", "nomad.version": version, "driver.raw_exec": "1"},
		"Drivers":    object{"raw_exec": object{"Detected": true, "Healthy": true}},
		"NodeResources": object{
			"Cpu":        object{"CpuShares": coresPerNode * coreMHz, "TotalCpuCores": coresPerNode},
			"Processors": object{"Topology": object{"Nodes": []byte{0}, "Cores": cores}},
			"Memory":     object{"MemoryMB": coresPerNode * 4096},
			"Disk":       object{"DiskMB": 1_000_000},
			// Nothing is placed on a node with no network.
			"Networks":       []object{{"Mode": "host", "Device": "lo", "IP": "127.0.0.1", "CIDR": "127.0.0.1/32", "MBits": 1000}},
			"MinDynamicPort": 20_000, "MaxDynamicPort": 32_000,
		},
		"ReservedResources": object{},
	}
}

func newUUID() string {
	var b [16]byte
	_, _ = rand.Read(b[:]) // It never fails.
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}
