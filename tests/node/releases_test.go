//go:build charts || cluster

package node

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"debug/elf"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"imgmeta.example/nodetests/rig"
)

// releases installs charts and runs their pods. The node has no pod network or kube-proxy, so this forwards the
// Services' ports. Where it has no controllers either, install makes one pod from a Deployment, on the node's network.
type releases struct {
	*rig.Node
	t *testing.T
	// images holds the charts' own, for anyone to pull.
	images *rig.Registry
}

func newReleases(t *testing.T) *releases {
	r := &releases{rig.Connect(t), t, rig.NewRegistry(t)}
	r.forward("default", "kubernetes", "443", "6443")
	// The kubelet reports no address on loopback, and exec and logs need one.
	r.must(nil, "kubectl", "patch", "node", "node", "--subresource=status", "--type=merge",
		`--patch={"status":{"addresses":[{"type":"InternalIP","address":"127.0.0.1"}]}}`)
	r.push("imgmeta:test", "/bin/imgmeta", r.daemonFiles())
	return r
}

// command runs a program with an object, if any, as its input.
func (r *releases) command(input any, argv ...string) (string, error) {
	var stderr strings.Builder
	command := exec.Command(argv[0], argv[1:]...)
	command.Stdin, command.Stderr = bytes.NewReader(r.json(input)), &stderr
	output, err := command.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", argv, err, &stderr)
	}
	return string(output), nil
}

func (r *releases) must(input any, argv ...string) string {
	r.t.Helper()
	output, err := r.command(input, argv...)
	r.check(err)
	return output
}

func (r *releases) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *releases) json(value any) []byte {
	data, err := json.Marshal(value)
	r.check(err)
	return data
}

func (r *releases) read(path string) []byte {
	data, err := os.ReadFile(path)
	r.check(err)
	return data
}

// write makes a file that a container of any user can read and run.
func (r *releases) write(path string, data []byte) string {
	r.check(os.MkdirAll(filepath.Dir(path), 0o755))
	r.check(os.WriteFile(path, data, 0o755))
	return path
}

func (r *releases) eventually(try func() error) {
	r.t.Helper()
	deadline := time.Now().Add(4 * time.Minute)
	for err := try(); err != nil; err = try() {
		if time.Now().After(deadline) {
			r.t.Fatalf("gave up waiting: %v", err)
		}
		time.Sleep(500 * time.Millisecond)
	}
}

// build returns a static Go program.
func (r *releases) build(folder string) []byte {
	program := filepath.Join(r.t.TempDir(), "program")
	r.must(nil, "env", "CGO_ENABLED=0", "go", "build", "-C", folder, "-ldflags=-s", "-o", program)
	return r.read(program)
}

// daemonFiles is what docker/Dockerfile copies: IMGMETA_BIN, any libraries that it needs, and the CA roots.
func (r *releases) daemonFiles() map[string][]byte {
	program := filepath.Join(r.t.TempDir(), "imgmeta")
	r.must(nil, "strip", "-o", program, os.Getenv("IMGMETA_BIN"))
	paths := []string{"/etc/ssl/certs/ca-certificates.crt"}
	binary, err := elf.Open(program)
	r.check(err)
	defer binary.Close()
	if binary.Section(".interp") != nil {
		paths = append(paths, regexp.MustCompile(`/\S+`).FindAllString(r.must(nil, "ldd", program), -1)...)
	}
	files := map[string][]byte{"bin/imgmeta": r.read(program)}
	for _, path := range paths {
		files[path[1:]] = r.read(path)
	}
	return files
}

func (r *releases) push(name, entrypoint string, files map[string][]byte) string {
	image := rig.NewImage(fmt.Sprintf(`{"Entrypoint":[%q],"Env":["PATH=/bin"],"User":"65532:65532"}`, entrypoint))
	image.Layers = []rig.Content{rig.Layer(files)}
	return r.images.Push(name, image.Manifest())
}

// namespace makes one with what the controllers would add.
func (r *releases) namespace(labels rig.Object) string {
	name := "test-" + strings.ToLower(rand.Text()[:6])
	r.Create(r.t, "/api/v1/namespaces", rig.Object{"metadata": rig.Object{"name": name, "labels": labels}})
	r.Create(r.t, "/api/v1/namespaces/"+name+"/serviceaccounts", rig.Object{"metadata": rig.Object{"name": "default"}})
	r.must(nil, "kubectl", "-n", name, "create", "configmap", "kube-root-ca.crt", "--from-file=ca.crt="+filepath.Join(r.Dir, "certs/apiserver.crt"))
	return name
}

// daemonValues are the library chart's, for a daemon that reads these registries.
func (r *releases) daemonValues(adminPort int, registries ...*rig.Registry) rig.Object {
	hosts := []string{r.images.Host}
	for _, registry := range registries {
		hosts = append(hosts, registry.Host)
	}
	return rig.Object{
		"image":     rig.Object{"repository": r.images.Host + "/imgmeta", "tag": "test"},
		"adminPort": adminPort, "registries": rig.Object{"plainHTTP": hosts},
	}
}

// installService installs helm/imgmeta, or the package that IMGMETA_CHART names, and returns its namespace.
func (r *releases) installService(daemonValues rig.Object, admit ...string) string {
	namespace := r.namespace(nil)
	r.install(namespace, "imgmeta", cmp.Or(os.Getenv("IMGMETA_CHART"), "../../helm/imgmeta"), rig.Object{
		"imgmeta": daemonValues, "admission": rig.Object{"enabled": true, "admit": admit},
		// Every Service's address is on loopback, so a port that it does not change needs no forwarding.
		// On the node's network, the kubelet has the default container port.
		"http": rig.Object{"port": 9443, "containerPort": 9443},
	})
	return namespace
}

// install returns once the release's pod, which has its name, is ready by its own probes.
func (r *releases) install(namespace, name, chart string, values rig.Object) {
	r.t.Helper()
	r.must(values, "helm", "install", name, chart, "-n", namespace, "--values=-")
	r.t.Cleanup(func() {
		if r.t.Failed() {
			status, _ := r.command(nil, "kubectl", "-n", namespace, "describe", "pod", name)
			log, _ := r.command(nil, "kubectl", "-n", namespace, "logs", name, "--all-containers", "--tail=40")
			r.t.Log(status, log)
		}
		r.must(nil, "kubectl", "-n", namespace, "delete", "pod", name, "--ignore-not-found")
		r.must(nil, "helm", "uninstall", name, "-n", namespace)
	})

	var pod rig.Object
	r.check(json.Unmarshal([]byte(r.must(nil, "kubectl", "-n", namespace, "get", "deployment", name, "-o=jsonpath={.spec.template}")), &pod))
	pod["apiVersion"], pod["kind"], pod["metadata"].(rig.Object)["name"] = "v1", "Pod", name
	rig.Spec(pod)["nodeName"], rig.Spec(pod)["hostNetwork"] = "node", true
	// Admission reads the priority class from a cache.
	r.eventually(func() error {
		_, err := r.command(pod, "kubectl", "-n", namespace, "create", "-f-")
		return err
	})
	r.must(nil, "kubectl", "-n", namespace, "wait", "--for=condition=Ready", "--timeout=3m", "pod/"+name)
}

func (r *releases) forward(namespace, service, port, targetPort string) {
	address := r.must(nil, "kubectl", "-n", namespace, "get", "service", service, "-o=jsonpath={.spec.clusterIP}")
	listener, err := net.Listen("tcp", net.JoinHostPort(address, port))
	r.check(err)
	r.t.Cleanup(func() { listener.Close() })
	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(to, from) // Either end may hang up.
		to.Close()
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			server, err := net.Dial("tcp", "127.0.0.1:"+targetPort)
			if err != nil {
				client.Close()
				continue
			}
			go pipe(server, client)
			go pipe(client, server)
		}
	}()
}

// admits waits until the API server would store the pod with these words in the output of a JSONPath template.
func (r *releases) admits(namespace string, pod rig.Object, template string, words ...string) {
	r.t.Helper()
	r.eventually(func() error {
		stored, err := r.command(pod, "kubectl", "-n", namespace, "create", "--dry-run=server", "-f-", "-o=jsonpath="+template)
		for _, word := range words {
			if err == nil && !strings.Contains(stored, word) {
				return fmt.Errorf("%s is %s, without %s", template, stored, word)
			}
		}
		return err
	})
}
