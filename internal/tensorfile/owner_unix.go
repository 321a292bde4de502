//go:build unix

package tensorfile

import (
	"os"
	"syscall"
)

// keepOwner gives file the group and the owner of old, as far as this user may. Only root can give a file away.
func keepOwner(file *os.File, old os.FileInfo) {
	if stat, ok := old.Sys().(*syscall.Stat_t); ok {
		_ = file.Chown(-1, int(stat.Gid))
		_ = file.Chown(int(stat.Uid), -1)
	}
}
