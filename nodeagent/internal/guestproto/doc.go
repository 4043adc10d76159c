// Package guestproto is the protocol between a node agent and the service inside a guest.
//
// One TCP connection carries a yamux session, and each call is one stream of frames. The host sends
// a Request, and the guest's last frame is a Result:
//
//	OpWriteStdin, OpUpload  host: Request Data* EOF   guest: Result
//	OpAttach                host: Request             guest: Output* Result
//	OpRun, OpRehearse       host: Request             guest: Ready Output* Result
//	OpDownload, OpReadFile  host: Request             guest: Data* Result
//	OpWriteFile             host: Request Data* EOF   guest: Data* Result
//	OpDial                  host: Request Data* EOF   guest: Ready Data* EOF Result
//	all others              host: Request             guest: Result
//
// The data that answers OpWriteFile is one item, a line of JSON. OpStatFile, OpMakeDirectory and
// OpMoveFile also send one before their Result, and OpListDirectory and OpListProcesses any number.
//
// A refusal may come at any point. The end of a stream never means success, because yamux reports a
// lost connection in the same way: the host closes a stream to abandon its call.
//
// A VM outlives an upgrade of the node agent, so the protocol only grows. Unknown fields are ignored
// and unknown operations refused. A request that an older guest would misread carries a higher
// Version, which that guest refuses.
package guestproto
