//go:build !unix

package tensorfile

import "os"

// keepOwner does nothing where files have no numbered owners.
func keepOwner(*os.File, os.FileInfo) {}
