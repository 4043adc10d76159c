package wire

// MaxTrafficCounts bounds the destinations of all the sessions in one TrafficReport.
const MaxTrafficCounts = 1024
