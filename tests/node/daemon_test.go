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
	"regexp"
	"slices"
	"strings"
	"testing"

	"imgmeta.example/nodetests/rig"
)

type daemon struct{ program, address string }

type resolved struct {
	Failure         *struct{ Reason, Message string }
	PinnedReference string
	Command         []string
	UID             *int
	UIDInPasswd     bool
	Config          struct {
		User, WorkingDir string
		Env              []string
	}
	Provenance struct {
		Caveats []struct{ Reason string }
	}
}

type resolvedPod struct{ Containers, Volumes []resolved }

var chartArgument = regexp.MustCompile(`(?m)^ +- "?(--[^"\n]+)"?$`)

// chartFlags are the daemon's flags in the service's chart, with the values that say where things are and no others.
// Those for its listeners, replicas and mounted files are left out, since no pod runs here.
func chartFlags(t *testing.T, hostsDir string) (flags []string) {
	rendered, err := exec.Command("helm", "template", "imgmeta", "../../helm/imgmeta", "--show-only=templates/deployment.yaml",
		"--set=imgmeta.image.repository=imgmeta", "--set=imgmeta.node.certsDir="+hostsDir,
		"--set=imgmeta.registries.plainHTTP={127.0.0.1}").CombinedOutput()
	if err != nil {
		t.Fatalf("helm template: %v: %s", err, rendered)
	}
	ofPod := regexp.MustCompile(`^--([a-z-]*listen|[a-z]*-audience|replicas|metrics[a-z-]*|cache-dir[a-z-]*)=|=/etc/`)
	for _, match := range chartArgument.FindAllStringSubmatch(string(rendered), -1) {
		if !ofPod.MatchString(match[1]) {
			flags = append(flags, match[1])
		}
	}
	return flags
}

// startDaemon sets the daemon up as the chart does. Only the timeout is its own, for a machine that is busy starting pods.
func startDaemon(t *testing.T, kubeconfig, hostsDir string, flags ...string) daemon {
	program := os.Getenv("IMGMETA_BIN")
	if program == "" {
		t.Fatal("set IMGMETA_BIN to the daemon's program")
	}
	command := exec.Command(program, "serve", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0",
		"--kubeconfig="+kubeconfig, "--registry-timeout=60s")
	command.Args, command.Env = slices.Concat(command.Args, chartFlags(t, hostsDir), flags), []string{}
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

func (d daemon) resolve(t *testing.T, pod rig.Object, flags ...string) (answer resolvedPod) {
	t.Helper()
	input, err := json.Marshal(pod)
	if err != nil {
		t.Fatal(err)
	}
	var complaints bytes.Buffer
	command := exec.Command(d.program, "pod", "--addr", d.address, "-n", "default", "-o", "json", "-f", "-")
	command.Args = append(command.Args, flags...)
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
		"nodes": {"metadata": rig.Object{"resourceVersion": "1"}, "items": []rig.Object{{"metadata": rig.Object{
			"name": "node", "labels": rig.Object{"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"},
		}}}},
		"runtimeclasses": {"metadata": rig.Object{"resourceVersion": "1"}},
	}
	for _, secret := range secrets {
		objects[secret["metadata"].(rig.Object)["name"].(string)] = secret
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		object, ok := objects[path.Base(request.URL.Path)]
		if !ok || request.URL.Query().Has("watch") {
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
