// Package placement decides which node, cores and memory a session gets, and says why when it gets
// none. It keeps two promises:
//
//   - A session runs only on a node of exactly its sensitivity, and never beside another tenant
//     unless that node is shared.
//   - No physical core runs two unrelated sessions at once.
//
// Deciding and recording are separate. [Cluster.Place] proposes; [Cluster.Assign] trusts nothing
// about a proposal and checks it against the promises again. The package does no I/O and reads no
// clock, and its answers depend only on the nodes, quotas and sessions that a Cluster holds, never
// on the order in which they arrived.
package placement
