package wire

import "slices"

// OmitRepeatedPools readies an update for sending. A pool is most of an assignment, and sessions come in batches.
func (u *FollowResponse) OmitRepeatedPools() {
	for i, assignment := range slices.Backward(u.GetAssignments()) {
		if i > 0 && assignment.GetPool() == u.GetAssignments()[i-1].GetPool() {
			assignment.Pool = nil
		}
	}
}

// RestorePools reverses OmitRepeatedPools. Assignments then share pools, which nobody may change.
func (u *FollowResponse) RestorePools() {
	for i, assignment := range u.GetAssignments() {
		if i > 0 && assignment.GetPool() == nil {
			assignment.Pool = u.GetAssignments()[i-1].GetPool()
		}
	}
}
