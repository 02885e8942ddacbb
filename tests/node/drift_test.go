package node

import (
	"bufio"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"imgmeta.example/nodetests/rig"
)

// inventoried is the part of a binding that tells of drift.
type inventoried struct {
	Digest  string
	Drifted bool
	Running []struct {
		Digest string
		Count  int
	}
}

func TestDriftShowsWhenATagIsPushedAgainUnderARunningPod(t *testing.T) {
	node, registry := rig.Connect(t), rig.NewRegistry(t)
	const namespace, pods = "drift", "/api/v1/namespaces/drift/pods"
	node.Create(t, "/api/v1/namespaces", rig.Object{"metadata": rig.Object{"name": namespace}})
	node.Create(t, "/api/v1/namespaces/drift/serviceaccounts", rig.Object{"metadata": rig.Object{"name": "default"}})
	release := func() rig.Content {
		return rig.Index(rig.NewImage(`{"Entrypoint":["/app"],"Env":["PROBE_STAY=1"]}`).Entry())
	}
	first, second := release(), release()
	image := registry.Push("team/app:stable", first)

	// No controller runs here, so the test makes the ReplicaSet's pods.
	labels, spec := rig.Object{"app": "web"}, rig.Spec(rig.Pod(image))
	spec["restartPolicy"], spec["terminationGracePeriodSeconds"] = "Always", 0
	node.Create(t, "/apis/apps/v1/namespaces/drift/replicasets", rig.Object{
		"metadata": rig.Object{"name": "web"},
		"spec": rig.Object{
			"selector": rig.Object{"matchLabels": labels},
			"template": rig.Object{"metadata": rig.Object{"labels": labels}, "spec": spec},
		},
	})
	start := func(name string) {
		owner := rig.Object{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web"}
		node.Create(t, pods, rig.Object{"metadata": rig.Object{"name": name, "ownerReferences": []rig.Object{owner}}, "spec": spec})
	}
	stop := func(name string) {
		body, err := node.Call(t.Context(), http.MethodDelete, pods+"/"+name, nil)
		if err != nil {
			t.Fatal(err)
		}
		body.Close()
	}
	inventory := startInventory(t, filepath.Join(node.Dir, "kubeconfig"), namespace)
	await := func(named rig.Content, drifted bool, running map[string]int) {
		t.Helper()
		var last []inventoried
		for end := time.Now().Add(4 * time.Minute); time.Now().Before(end); time.Sleep(200 * time.Millisecond) {
			if last = inventory(); len(last) != 1 {
				continue
			}
			counts := map[string]int{}
			for _, one := range last[0].Running {
				counts[one.Digest] = one.Count
			}
			if last[0].Digest == named.Digest() && maps.Equal(counts, running) {
				if last[0].Drifted != drifted {
					t.Fatalf("drifted should be %v: %+v", drifted, last)
				}
				return
			}
		}
		t.Fatalf("wanted one binding that names %s and runs %v, got %+v", named.Digest(), running, last)
	}

	start("old")
	await(first, false, map[string]int{first.Digest(): 1})
	registry.Push("team/app:stable", second)
	await(second, true, map[string]int{first.Digest(): 1})
	start("new")
	await(second, true, map[string]int{first.Digest(): 1, second.Digest(): 1})
	stop("old")
	await(second, false, map[string]int{second.Digest(): 1})
	stop("new")
}

// startInventory runs a daemon that watches one namespace, and returns a way to list its bindings.
func startInventory(t *testing.T, kubeconfig, namespace string) func() []inventoried {
	program := os.Getenv("IMGMETA_BIN")
	serve := exec.Command(program, "serve", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0", "--log-format=json",
		"--kubeconfig="+kubeconfig, "--namespace="+namespace, "--ttl=3s", "--plain-http=127.0.0.1", "--allow-address=127.0.0.1")
	serve.Env = []string{}
	log, err := serve.StderrPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := serve.Start(); err != nil {
		t.Fatalf("IMGMETA_BIN: %v", err)
	}
	t.Cleanup(func() {
		_ = serve.Process.Kill()
		_ = serve.Wait()
	})
	var listening struct{ Server, Address string }
	for lines := bufio.NewScanner(log); listening.Server != "grpc"; {
		if !lines.Scan() || json.Unmarshal(lines.Bytes(), &listening) != nil {
			t.Fatalf("the daemon did not start: %s", lines.Text())
		}
	}
	go func() { _, _ = io.Copy(io.Discard, log) }()

	return func() []inventoried {
		list := exec.Command(program, "bindings", "--addr", listening.Address, "-n", namespace, "-o", "json")
		list.Env = []string{}
		var answer struct{ Bindings []inventoried }
		output, err := list.CombinedOutput()
		if err != nil || json.Unmarshal(output, &answer) != nil {
			t.Logf("imgmeta bindings: %v: %s", err, output)
		}
		return answer.Bindings
	}
}
