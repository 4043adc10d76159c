// Package plugpb holds the messages that Nomad exchanges with a task driver.
//
// Only field numbers and wire types are Nomad's. The names are ours, and fields that the driver
// neither reads nor writes are left out. Package nomaddriver names the services and their methods.
package plugpb
