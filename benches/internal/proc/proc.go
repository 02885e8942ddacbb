// Package proc starts programs on chosen cores and reads what they use from /proc.
package proc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// Process is a running program whose output goes to a file.
type Process struct {
	name   string
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

// Start runs a program on the given cores, keeping its output in dir. The program gets an empty
// environment apart from PATH, so that no proxy, cloud or IMGMETA_ setting can reach it.
func Start(dir, name string, cores Cores, argv ...string) (*Process, error) {
	log, err := os.CreateTemp(dir, name+"-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()

	// Runtimes size their thread pools at start, so the affinity must be set before exec.
	cmd := exec.Command("taskset", append([]string{"--cpu-list", cores.String()}, argv...)...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH")}
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("starting %s: %w", name, err)
	}
	p := &Process{name: name, cmd: cmd, log: log.Name(), exited: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // Await reports an early exit, with the output.
		close(p.exited)
	}()
	return p, nil
}

// Stop kills the process and waits for it.
func (p *Process) Stop() {
	_ = p.cmd.Process.Kill() // Fails only if it has already exited.
	<-p.exited
}

// Output returns what the process has written so far.
func (p *Process) Output() []byte {
	output, _ := os.ReadFile(p.log)
	return output
}

// Await polls until check passes. It gives up when the process exits or three minutes go by.
func (p *Process) Await(ctx context.Context, every time.Duration, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	for {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-time.After(every):
			continue
		case <-p.exited:
			err = errors.New(p.cmd.ProcessState.String())
		case <-ctx.Done():
			err = errors.Join(err, ctx.Err())
		}
		output := p.Output()
		return fmt.Errorf("waiting for %s: %w\n%s", p.name, err, output[max(0, len(output)-2000):])
	}
}

// AwaitAddress returns the first line of output, where the helper servers print their address.
func (p *Process) AwaitAddress(ctx context.Context) (string, error) {
	var address string
	err := p.Await(ctx, 5*time.Millisecond, func() error {
		line, _, complete := bytes.Cut(p.Output(), []byte("\n"))
		address = string(line)
		if !complete || !strings.HasPrefix(address, "127.0.0.1:") {
			return errors.New("no address printed")
		}
		return nil
	})
	return address, err
}

// Pin moves every thread of the process to the given cores.
func (p *Process) Pin(cores Cores) error {
	return pin(p.cmd.Process.Pid, cores)
}

// Sibling returns the path of a program that was built beside this one.
func Sibling(name string) (string, error) {
	self, err := os.Executable()
	return filepath.Join(filepath.Dir(self), name), err
}

// FreePort returns a loopback port that was unused a moment ago.
func FreePort() (int, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	defer listener.Close()
	return listener.Addr().(*net.TCPAddr).Port, nil
}
