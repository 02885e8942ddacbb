package soak

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"imgmeta.example/benches/internal/bench"
)

// confine returns a program that runs the daemon in a cgroup with the memory limit, and a sentence for the report.
// It asks the user's own systemd for a scope, which needs no right to the host's cgroups and ends with the daemon.
// Where there is none, it returns the daemon itself.
func confine(r *bench.Run) (binary, note string) {
	scope := []string{"--user", "--scope", "--quiet", "--collect",
		fmt.Sprintf("--property=MemoryMax=%dM", bench.MemoryLimitMiB), "--property=MemorySwapMax=0"}
	// systemd accepts the limit even where the memory controller is not the user's.
	const readLimit = `cat "/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)/memory.max"`
	limit, err := exec.CommandContext(r.Ctx, "systemd-run", slices.Concat(scope, []string{"sh", "-c", readLimit})...).Output()
	if err != nil || strings.TrimSpace(string(limit)) != fmt.Sprint(bench.MemoryLimitMiB<<20) {
		return r.Binary, "The daemon had no cgroup of its own, since `systemd-run --user` could not make one."
	}
	// The daemon is given almost no environment, and systemd-run finds its manager by this.
	script := fmt.Sprintf("#!/bin/sh\nXDG_RUNTIME_DIR=%s exec systemd-run %s %s \"$@\"\n",
		quote(os.Getenv("XDG_RUNTIME_DIR")), strings.Join(scope, " "), quote(r.Binary))
	binary = filepath.Join(r.Dir, "imgmeta-confined")
	bench.Check(os.WriteFile(binary, []byte(script), 0o700))
	return binary, "The daemon ran in a cgroup with that limit."
}

func quote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }
