package proc

import (
	"fmt"
	"os"
	"strings"
	"time"
)

// MiB is the unit in which memory is reported.
const MiB = 1 << 20

// Usage is what a process holds at one moment.
type Usage struct {
	// Resident and Peak are VmRSS and VmHWM, in bytes.
	Resident, Peak float64
	Files          int
	// Per thread, from schedstat: /proc/PID/stat counts only in steps of 10 ms.
	cpu map[int]time.Duration
}

// Usage reads the process's present use of memory, files and CPU.
func (p *Process) Usage() (Usage, error) {
	pid := p.cmd.Process.Pid
	usage := Usage{cpu: map[int]time.Duration{}}
	status := fmt.Sprintf("/proc/%d/status", pid)
	var err error
	if usage.Resident, err = sizeField(status, "VmRSS"); err != nil {
		return usage, err
	}
	if usage.Peak, err = sizeField(status, "VmHWM"); err != nil {
		return usage, err
	}
	files, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	if err != nil {
		return usage, err
	}
	usage.Files = len(files)

	threads, err := threadsOf(pid)
	if err != nil {
		return usage, err
	}
	for _, thread := range threads {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%d/schedstat", pid, thread))
		if err != nil && thread != pid {
			continue // The thread has just ended.
		}
		var nanoseconds int64
		if _, err := fmt.Sscan(string(stat), &nanoseconds); err != nil {
			return usage, fmt.Errorf("reading the schedstat of %s: %w", p.name, err)
		}
		usage.cpu[thread] = time.Duration(nanoseconds)
	}
	return usage, nil
}

// CPUSince returns the user and system time spent since an earlier reading.
// The zero Usage stands for the start of the process.
func (u Usage) CPUSince(earlier Usage) time.Duration {
	var spent time.Duration
	for thread, total := range u.cpu {
		spent += total - earlier.cpu[thread]
	}
	return spent
}

// CPUDuring returns the CPU time that the process spends while work runs.
func (p *Process) CPUDuring(work func() error) (time.Duration, error) {
	before, err := p.Usage()
	if err != nil {
		return 0, err
	}
	if err := work(); err != nil {
		return 0, err
	}
	after, err := p.Usage()
	return after.CPUSince(before), err
}

// Describe names the processor, memory and kernel, and how busy they are.
func (m Machine) Describe() string {
	model, _ := field("/proc/cpuinfo", "model name")
	memory, _ := sizeField("/proc/meminfo", "MemTotal")
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	averages, _ := os.ReadFile("/proc/loadavg")
	average, _, _ := strings.Cut(string(averages), " ")
	return fmt.Sprintf("%d cores of %s, %.0f GiB, Linux %s, load average %s at the start",
		len(m.All), model, memory/(1<<30), strings.TrimSpace(string(kernel)), average)
}

func field(path, name string) (string, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(text)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value), nil
		}
	}
	return "", fmt.Errorf("%s has no %s", path, name)
}

func sizeField(path, name string) (float64, error) {
	value, err := field(path, name)
	if err != nil {
		return 0, err
	}
	var kibibytes float64
	_, err = fmt.Sscanf(value, "%f kB", &kibibytes)
	return kibibytes * 1024, err
}
