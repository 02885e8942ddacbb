package proc

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Cores is a list of CPU numbers.
type Cores []int

func (c Cores) String() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint([]int(c)), "[]"), " ", ",")
}

// Machine divides the usable cores between the server under test and everything else.
type Machine struct {
	All    Cores
	Server Cores
	Rest   Cores
}

// Divide sets one core aside for the server under test.
func Divide() (Machine, error) {
	var set unix.CPUSet
	if err := unix.SchedGetaffinity(0, &set); err != nil {
		return Machine{}, err
	}
	var all Cores
	for core := 0; len(all) < set.Count(); core++ {
		if set.IsSet(core) {
			all = append(all, core)
		}
	}
	if len(all) < 2 {
		return Machine{}, errors.New("two cores are needed: one for the server and one for the load")
	}
	return Machine{All: all, Server: all[:1], Rest: all[1:]}, nil
}

// PinSelf moves this process to the given cores.
func PinSelf(cores Cores) error {
	runtime.GOMAXPROCS(len(cores))
	return pin(os.Getpid(), cores)
}

func pin(pid int, cores Cores) error {
	var set unix.CPUSet
	for _, core := range cores {
		set.Set(core)
	}
	// The second pass catches a thread that an unmoved one started during the first.
	for range 2 {
		threads, err := threadsOf(pid)
		if err != nil {
			return err
		}
		for _, thread := range threads {
			if err := unix.SchedSetaffinity(thread, &set); err != nil && !errors.Is(err, unix.ESRCH) {
				return err
			}
		}
	}
	return nil
}

func threadsOf(pid int) ([]int, error) {
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	if err != nil {
		return nil, err
	}
	threads := make([]int, len(entries))
	for i, entry := range entries {
		if threads[i], err = strconv.Atoi(entry.Name()); err != nil {
			return nil, err
		}
	}
	return threads, nil
}
