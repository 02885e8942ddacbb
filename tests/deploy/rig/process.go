// Package rig runs real servers on loopback for the deployment tests: kube-apiserver and etcd,
// CNCF distribution, Valkey and the daemon. It stands in for the kubelet only.
package rig

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// Root is the repository, seen from the folder that the tests run in.
const Root = "../.."

// Must is for set-up that fails only on a broken machine.
func Must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// Program finds a program on PATH. Without it the test is recorded in IMGMETA_SKIPPED_LOG and
// skipped, or fails if IMGMETA_REQUIRE_TOOLS is 1.
func Program(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err == nil {
		return path
	}
	if os.Getenv("IMGMETA_REQUIRE_TOOLS") == "1" {
		t.Fatalf("%s is not installed; run scripts/tools %s", name, name)
	}
	if path := os.Getenv("IMGMETA_SKIPPED_LOG"); path != "" {
		log := Must(os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644))
		defer log.Close()
		fmt.Fprintf(log, "deploy::%s (needs %s)\n", t.Name(), name)
	}
	t.Skipf("needs %s", name)
	return ""
}

// Daemon is the binary under test.
func Daemon(t *testing.T) string {
	t.Helper()
	path := os.Getenv("IMGMETA_BIN")
	if path == "" {
		t.Fatal("IMGMETA_BIN is not set; run scripts/test-deploy")
	}
	return path
}

// Eventually polls until try returns nil.
func Eventually(t *testing.T, try func() error) {
	t.Helper()
	deadline := time.Now().Add(3 * time.Minute)
	for err := try(); err != nil; err = try() {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting: %v", err)
		}
		time.Sleep(100 * time.Millisecond)
	}
}

// Write replaces a file in one step, and returns its path.
func Write(dir, name, content string) string {
	path := filepath.Join(dir, name)
	check(os.MkdirAll(filepath.Dir(path), 0o755))
	check(os.WriteFile(path+".new", []byte(content), 0o700))
	check(os.Rename(path+".new", path))
	return path
}

// JSON encodes a value.
func JSON(value any) string {
	return string(Must(json.Marshal(value)))
}

// Map is a JSON or YAML object.
type Map = map[string]any

// FreeAddress is a loopback address that nothing listens on.
func FreeAddress() string {
	listener := Must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	return listener.Addr().String()
}

// Process is a running program and its output.
type Process struct {
	command *exec.Cmd
	log     *os.File
	exited  chan struct{}
}

// spawn passes on none of the tests' own environment, which may name a proxy or a cloud account.
func spawn(dir string, env []string, program string, args ...string) *Process {
	p := &Process{exec.Command(program, args...), Must(os.CreateTemp(dir, "log")), make(chan struct{})}
	p.command.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + dir}, env...)
	p.command.Dir, p.command.Stdout, p.command.Stderr = dir, p.log, p.log
	p.command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	check(p.command.Start())
	go func() {
		p.command.Wait()
		p.log.Close()
		close(p.exited)
	}()
	return p
}

// Start runs a program until the test ends, and shows its last output if the test fails.
func Start(t *testing.T, env []string, program string, args ...string) *Process {
	p := spawn(t.TempDir(), env, program, args...)
	t.Cleanup(func() {
		p.Kill()
		if output := p.Output(); t.Failed() {
			t.Logf("%s %s\n%s", filepath.Base(program), args, output[max(0, len(output)-3000):])
		}
	})
	return p
}

// Output is all that the program has printed.
func (p *Process) Output() string {
	return string(Must(os.ReadFile(p.log.Name())))
}

// Kill returns once the process is gone.
func (p *Process) Kill() {
	p.command.Process.Kill()
	<-p.exited
}

// Terminate sends SIGTERM and expects a clean exit.
func (p *Process) Terminate(t *testing.T) {
	t.Helper()
	check(p.command.Process.Signal(syscall.SIGTERM))
	<-p.exited
	if !p.command.ProcessState.Success() {
		t.Fatalf("after SIGTERM: %s", p.command.ProcessState)
	}
}

// Await is Eventually, but stops as soon as the process does.
func (p *Process) Await(t *testing.T, try func() error) {
	t.Helper()
	Eventually(t, func() error {
		select {
		case <-p.exited:
			t.Fatalf("%s exited:\n%s", p.command.Path, p.Output())
		default:
		}
		return try()
	})
}

// Address waits for the log line that tells on which TCP address a server listens.
func (p *Process) Address(t *testing.T, server string) (address string) {
	t.Helper()
	p.Await(t, func() error {
		for line := range strings.Lines(p.Output()) {
			var fields struct{ Server, Address string }
			if json.Unmarshal([]byte(line), &fields) == nil && fields.Server == server && !strings.HasPrefix(fields.Address, "unix:") {
				address = fields.Address
				return nil
			}
		}
		return fmt.Errorf("%s is not listening", server)
	})
	return address
}

// StartValkey returns the address of a server that demands this password.
func StartValkey(t *testing.T, password string) string {
	address := FreeAddress()
	host, port, _ := net.SplitHostPort(address)
	server := Start(t, nil, Program(t, "valkey-server"), "--bind", host, "--port", port, "--save", "", "--requirepass", password)
	server.Await(t, func() error { return accepts(address) })
	return address
}

func accepts(address string) error {
	conn, err := net.Dial("tcp", address)
	if err == nil {
		conn.Close()
	}
	return err
}
