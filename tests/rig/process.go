// Package rig runs real servers on loopback for the Go tests: kube-apiserver and etcd, CNCF
// distribution, Valkey and the daemon. It stands in for the kubelet only.
//
// Its subpackages know nothing of testing.T, and serve the benchmarks too.
package rig

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/pki"
	"imgmeta.example/rig/proc"
)

const pollInterval = 50 * time.Millisecond

// Certificate is a certificate and its key, as PEM.
type Certificate = pki.Certificate

// NewCA makes a self-signed root.
func NewCA() *Certificate { return pki.NewCA() }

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
		fmt.Fprintf(log, "%s (needs %s)\n", t.Name(), name)
	}
	t.Skipf("needs %s", name)
	return ""
}

// Daemon is the binary under test.
func Daemon(t *testing.T) string {
	t.Helper()
	path := os.Getenv("IMGMETA_BIN")
	if path == "" {
		t.Fatal("IMGMETA_BIN is not set; run scripts/test-deploy or scripts/test-compat")
	}
	return path
}

// Eventually polls until try returns nil.
func Eventually(t *testing.T, try func() error) {
	t.Helper()
	deadline := time.Now().Add(proc.Patience)
	for err := try(); err != nil; err = try() {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting: %v", err)
		}
		time.Sleep(pollInterval)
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
func FreeAddress() string { return Must(proc.FreeAddress()) }

// Process is a running program that fails the test when it misbehaves.
type Process struct {
	*proc.Process
}

// Start runs a program until the test ends, and shows its last output if the test fails.
// It passes on none of the tests' own environment.
func Start(t *testing.T, env []string, program string, args ...string) *Process {
	p := Must(proc.Start(proc.Command{Dir: t.TempDir(), Env: env, Argv: append([]string{program}, args...)}))
	t.Cleanup(func() {
		if p.Kill(); t.Failed() {
			t.Logf("%s %s\n%s", filepath.Base(program), args, p.Tail())
		}
	})
	return &Process{p}
}

// Terminate sends SIGTERM and expects a clean exit.
func (p *Process) Terminate(t *testing.T) {
	t.Helper()
	succeed(t, p.Process.Terminate())
}

// Await is Eventually, but stops as soon as the process does.
func (p *Process) Await(t *testing.T, try func() error) {
	t.Helper()
	succeed(t, p.Process.Await(t.Context(), pollInterval, try))
}

// Address waits for the log line that tells on which TCP address a server listens.
func (p *Process) Address(t *testing.T, server string) string {
	t.Helper()
	address, err := daemon.Listener(t.Context(), p.Process, server)
	succeed(t, err)
	return address
}

func succeed(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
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
