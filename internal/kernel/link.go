package kernel

// Link carries out collectives among some processes. Each works in place. In the
// last two, all is one equal part for each process, and mine is this one's.
type Link interface {
	AllReduce(b Buffer, takeMax bool) error
	AllGather(all, mine Buffer) error
	ReduceScatter(all, mine Buffer) error
}

// LinkID names a link that is being made.
type LinkID [128]byte

// Linker is a back end that can link its memory to that of other processes' devices.
type Linker interface {
	// Identity is the same for two devices only if they are one piece of hardware.
	Identity() [16]byte
	// CanLink reports why no link can be made, if so.
	CanLink() error
	NewLinkID() (LinkID, error)
	Join(id LinkID, rank, size int) (Link, error)
	// LinkErr reports whether a link has failed, as when a peer dies. Any goroutine may call it, at any time.
	LinkErr() error
}
