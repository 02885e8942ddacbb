package node

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"imgmeta.example/nodetests/rig"
)

type daemon struct{ program, address string }

type resolved struct {
	Failure         *struct{ Reason, Message string }
	PinnedReference string
	Command         []string
	Config          struct {
		User, WorkingDir string
		Env              []string
	}
	Provenance struct {
		Caveats []struct{ Reason string }
	}
}

type resolvedPod struct{ Containers, Volumes []resolved }

// startDaemon sets the daemon up as for a cluster of such nodes.
func startDaemon(t *testing.T, kubeconfig, hostsDir string, flags ...string) daemon {
	program := os.Getenv("IMGMETA_BIN")
	if program == "" {
		t.Fatal("set IMGMETA_BIN to the daemon's program")
	}
	command := exec.Command(program, "serve", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0", "--log-format=json",
		"--kubeconfig="+kubeconfig, "--no-watch", "--platforms=linux/amd64", "--hosts-dir="+hostsDir,
		"--mirror-credentials=image", "--plain-http=127.0.0.1", "--allow-address=127.0.0.1", "--registry-timeout=60s")
	command.Args, command.Env = append(command.Args, flags...), []string{}
	log, err := command.StderrPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = command.Process.Kill()
		_ = command.Wait()
	})
	var said []string
	for lines := bufio.NewScanner(log); lines.Scan(); {
		said = append(said, lines.Text())
		var line struct{ Server, Address string }
		if json.Unmarshal(lines.Bytes(), &line) == nil && line.Server == "grpc" {
			go func() { _, _ = io.Copy(io.Discard, log) }()
			return daemon{program, line.Address}
		}
	}
	t.Fatalf("the daemon did not start:\n%s", strings.Join(said, "\n"))
	return daemon{}
}

func (d daemon) resolve(t *testing.T, pod rig.Object) (answer resolvedPod) {
	t.Helper()
	input, err := json.Marshal(pod)
	if err != nil {
		t.Fatal(err)
	}
	var complaints bytes.Buffer
	command := exec.Command(d.program, "pod", "--addr", d.address, "-n", "default", "-o", "json", "-f", "-")
	command.Stdin, command.Stderr, command.Env = bytes.NewReader(input), &complaints, []string{}
	// A container's failure is printed, and then sets the exit code.
	output, exit := command.Output()
	if err := json.Unmarshal(output, &answer); err != nil || len(answer.Containers) == 0 {
		t.Fatalf("imgmeta pod: %v, %v: %s", exit, err, &complaints)
	}
	return answer
}

// secretServer stands in for the API server where there is no node, and returns its kubeconfig.
func secretServer(t *testing.T, secrets []rig.Object) string {
	objects := map[string]rig.Object{
		"default": {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": rig.Object{"name": "default"}},
	}
	for _, secret := range secrets {
		objects[secret["metadata"].(rig.Object)["name"].(string)] = secret
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		object, ok := objects[path.Base(request.URL.Path)]
		if !ok {
			w.WriteHeader(http.StatusNotFound)
			object = rig.Object{"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "NotFound", "code": 404}
		}
		_ = json.NewEncoder(w).Encode(object)
	}))
	t.Cleanup(server.Close)
	file := filepath.Join(t.TempDir(), "kubeconfig")
	config := fmt.Sprintf(`{"current-context":"c","clusters":[{"name":"c","cluster":{"server":%q}}],
		"users":[{"name":"c","user":{}}],"contexts":[{"name":"c","context":{"cluster":"c","user":"c"}}]}`, server.URL)
	if err := os.WriteFile(file, []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	return file
}
