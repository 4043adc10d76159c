package wire

// Account says what became of a request: "request a-1 is denied: not now".
func (r *AskResponse) Account() string {
	text := "request " + r.GetId() + " is " + r.GetState()
	if r.GetReason() != "" {
		text += ": " + r.GetReason()
	}
	return text
}
