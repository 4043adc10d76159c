package cluster

// Spare returns how many more voters answered this server lately than a quorum needs. It asks none of them.
func (c *Cluster) Spare() int { return c.spare(voters(c.Raft.Members()), c.directory.answers()) }
