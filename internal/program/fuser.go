package program

import "github.com/fusegrad/fusegrad/internal/kernel"

// FuseBeforeJoining makes those calls of a [kernel.Fuser] that save more than [JoinProducts] would, and that it would hide.
func FuseBeforeJoining(p Program, fuser kernel.Fuser) Program {
	return joinThinProducts(fuseGates(FoldViews(sumShallowProducts(p, fuser)), fuser), fuser)
}

// FuseAfterJoining makes the rest.
func FuseAfterJoining(p Program, fuser kernel.Fuser) Program {
	return addGatherGradsInPlace(foldCopiesIntoRotations(FoldViews(sumAllProducts(p, fuser)), fuser), fuser)
}
