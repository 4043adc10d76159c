package wire

// MaxPulls is how many of its pulls a node reports at a time.
const MaxPulls = 16
