package kernel

import (
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

func systemMemory() uint64 {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return maxBytes
	}
	unit := uint64(info.Unit)
	ram, swap := uint64(info.Totalram)*unit, uint64(info.Totalswap)*unit //nolint:unconvert // 32 bits on some systems
	groups, _ := os.ReadFile("/proc/self/cgroup")                        // without it no limit is known
	limit := min(ram, cgroupLimit("/sys/fs/cgroup", string(groups))) + swap
	for _, resource := range []int{unix.RLIMIT_AS, unix.RLIMIT_DATA} {
		var r unix.Rlimit
		if unix.Getrlimit(resource, &r) == nil {
			limit = min(limit, r.Cur)
		}
	}
	return limit
}

// cgroupLimit is the lowest limit of some control groups, as /proc lists them, and of those above them.
func cgroupLimit(root, groups string) uint64 {
	limit := uint64(maxBytes)
	for line := range strings.Lines(groups) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controller, group, _ := strings.Cut(rest, ":")
		file, known := map[string]string{"": "memory.max", "memory": "memory.limit_in_bytes"}[controller]
		for group = path.Join("/", group); known; group = path.Dir(group) {
			text, _ := os.ReadFile(path.Join(root, controller, group, file))
			if n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil {
				limit = min(limit, n)
			}
			known = group != "/"
		}
	}
	return limit
}
