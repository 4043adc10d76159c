package wire

import (
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// NewPlacement is the inverse of Placement.Decode.
func NewPlacement(p placement.Placement) *Placement { return new(Placement).Set(p) }

// Set is NewPlacement into a message that nothing else refers to. It returns that message.
func (p *Placement) Set(from placement.Placement) *Placement {
	p.Node, p.WarmVm, p.Cpus = from.Node, from.WarmVM, p.Cpus[:0]
	for _, cpu := range from.CPUs {
		p.Cpus = append(p.Cpus, uint32(cpu))
	}
	for len(p.Memory) < len(from.Memory) {
		p.Memory = append(p.Memory, &Memory{})
	}
	p.Memory = p.Memory[:len(from.Memory)]
	for i, memory := range from.Memory {
		p.Memory[i].Numa, p.Memory[i].Mib = int32(memory.NUMA), uint32(memory.MiB)
	}
	return p
}

// Decode returns the placement in the placer's terms.
func (p *Placement) Decode() placement.Placement {
	return placement.Placement{Node: p.GetNode(), CPUs: Convert[int](p.GetCpus()), Memory: decodeMemory(p.GetMemory()), WarmVM: p.GetWarmVm()}
}

// Decode returns a node with this capacity in the placer's terms.
func (c *Capacity) Decode(name string, partition *pb.Partition, claimedBy string) placement.Node {
	node := placement.Node{
		Name:        name,
		Partition:   DecodePartition(partition),
		ClaimedBy:   claimedBy,
		Reserved:    Convert[int](c.GetReserved()),
		Memory:      decodeMemory(c.GetMemory()),
		OverheadMiB: int(c.GetOverheadMib()),

		ParkedPerCore: int(c.GetParkedPerCore()),
	}
	for _, cpu := range c.GetCpus() {
		node.CPUs = append(node.CPUs, placement.CPU{
			ID: int(cpu.GetId()), Core: int(cpu.GetCore()), Cache: int(cpu.GetCache()), NUMA: int(cpu.GetNuma()),
		})
	}
	return node
}

// DecodePartition returns the partition in the placer's terms.
func DecodePartition(p *pb.Partition) placement.Partition {
	return placement.Partition{Sensitivity: placement.Sensitivity(p.GetSensitivity()), Tenancy: p.GetTenancy()}
}

func decodeMemory(encoded []*Memory) []placement.Memory {
	var decoded []placement.Memory
	for _, memory := range encoded {
		decoded = append(decoded, placement.Memory{NUMA: int(memory.GetNuma()), MiB: int(memory.GetMib())})
	}
	return decoded
}

// Convert turns a list of CPU numbers from one integer type into the other.
func Convert[To, From int | uint32](numbers []From) []To {
	var converted []To
	for _, number := range numbers {
		converted = append(converted, To(number))
	}
	return converted
}
