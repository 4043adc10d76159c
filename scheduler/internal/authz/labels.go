package authz

// Labels returns what a call may be counted under. Callers choose the path, so only the table's count.
func (e Event) Labels() (procedure, code string) {
	procedure, code = "unknown", "ok"
	if _, known := table[e.Procedure]; known {
		procedure = e.Procedure
	}
	if e.Err != nil {
		code = codeOf(e.Err).String()
	}
	return procedure, code
}
