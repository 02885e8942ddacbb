// Package proc starts programs on chosen cores and reads what they use from /proc.
package proc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// Patience is how long anything is waited for, unless the context has a deadline of its own.
const Patience = 3 * time.Minute

// Command says what to run.
type Command struct {
	Argv []string
	// Name is for messages. By default it is the program's.
	Name string
	// Dir is the working and home folder, and receives the output.
	Dir string
	// Env is all that the program gets beside PATH and HOME, so that no proxy or cloud account can reach it.
	Env []string
	// Cores may be empty, for those of this process.
	Cores Cores
}

// Process is a running program whose output goes to a file.
type Process struct {
	name   string
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

// Start runs a program, which dies with this one at the latest.
func Start(command Command) (*Process, error) {
	name, argv := cmp.Or(command.Name, filepath.Base(command.Argv[0])), command.Argv
	log, err := os.CreateTemp(command.Dir, name+"-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()

	if len(command.Cores) > 0 {
		// Runtimes size their thread pools at start, so the affinity must be set before exec.
		argv = slices.Concat([]string{"taskset", "--cpu-list", command.Cores.String()}, argv)
	}
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + command.Dir}, command.Env...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = command.Dir, log, log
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

// Kill returns once the process is gone. It may be called again.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // Fails only if it has already exited.
	<-p.exited
}

// Terminate sends SIGTERM and expects a clean exit.
func (p *Process) Terminate() error {
	if err := p.cmd.Process.Signal(syscall.SIGTERM); err != nil {
		return err
	}
	select {
	case <-p.exited:
	case <-time.After(Patience):
		return fmt.Errorf("%s is still running after SIGTERM", p.name)
	}
	if !p.cmd.ProcessState.Success() {
		return fmt.Errorf("%s after SIGTERM: %s", p.name, p.cmd.ProcessState)
	}
	return nil
}

// Output is all that the program has printed.
func (p *Process) Output() string {
	output, _ := os.ReadFile(p.log)
	return string(output)
}

// Tail is the end of the output.
func (p *Process) Tail() string {
	output := p.Output()
	return output[max(0, len(output)-3000):]
}

// Await polls until check passes. It gives up as soon as the process exits.
func (p *Process) Await(ctx context.Context, every time.Duration, check func() error) error {
	if _, limited := ctx.Deadline(); !limited {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, Patience)
		defer cancel()
	}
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
		return fmt.Errorf("waiting for %s: %w\n%s", p.name, err, p.Tail())
	}
}

// AwaitAddress returns the first line of output, where the helper servers print their address.
func (p *Process) AwaitAddress(ctx context.Context) (address string, err error) {
	err = p.Await(ctx, 5*time.Millisecond, func() error {
		var complete bool
		if address, _, complete = strings.Cut(p.Output(), "\n"); !complete || !strings.HasPrefix(address, "127.0.0.1:") {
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

// FreeAddress is a loopback address that nothing listened on a moment ago.
func FreeAddress() (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	defer listener.Close()
	return listener.Addr().String(), nil
}
