//go:build cluster

package node

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"imgmeta.example/nodetests/rig"
)

const (
	home         = "imgmeta-system"
	clusterToken = "averysecretvalueinthewebhookspath"
)

// cluster is the node with kube-scheduler and kube-controller-manager, and the chart as they run it.
// scripts/test-cluster starts it.
type cluster struct{ *releases }

func newCluster(t *testing.T) cluster {
	c := cluster{newReleases(t)}
	c.installDaemon(nil)
	return c
}

// installDaemon installs the chart so that it fails closed. The node has no pod network, so the daemon uses the node's.
func (c cluster) installDaemon(more rig.Object) {
	t := c.t
	daemon := c.daemonValues(9465)
	daemon["registries"] = rig.Object{"plainHTTP": []string{"127.0.0.1"}}
	daemon["node"] = rig.Object{"certsDir": filepath.Join(c.Dir, "certs.d")}
	// For a machine that is busy starting pods.
	daemon["extraArgs"] = []string{"--registry-timeout=25s"}
	values := rig.Object{
		"imgmeta": daemon, "replicas": 1, "hostNetwork": true,
		// Every Service's address is on loopback, so a port that it does not change needs no forwarding.
		"http": rig.Object{"containerPort": 8443},
		"admission": rig.Object{
			"enabled": true, "admit": []string{"pin", "pullable"}, "onOutage": "deny",
			"failurePolicy": "Fail", "timeoutSeconds": 30, "token": clusterToken,
		},
	}
	chart := cmp.Or(os.Getenv("IMGMETA_CHART"), "../../helm/imgmeta")
	install := []string{"helm", "install", "imgmeta", chart, "-n", home, "--create-namespace", "--wait", "--timeout=5m", "--values=-"}
	maps.Copy(values, more)
	t.Cleanup(func() {
		if t.Failed() {
			events, _ := c.command(nil, "kubectl", "get", "events", "-A", "--field-selector=type=Warning")
			log, _ := c.command(nil, "kubectl", "-n", home, "logs", "deployment/imgmeta", "--tail=40")
			t.Log(events, log)
		}
		c.uninstall()
	})
	c.must(values, install...)
}

// uninstall returns once the daemon has given up the node's ports.
func (c cluster) uninstall() {
	c.must(nil, "helm", "uninstall", "imgmeta", "-n", home, "--ignore-not-found")
	c.must(nil, "kubectl", "-n", home, "delete", "pods", "--all")
}

// tenant makes a namespace, and waits for the controllers to give it a ServiceAccount.
func (c cluster) tenant(name string, labels rig.Object) string {
	c.Create(c.t, "/api/v1/namespaces", rig.Object{"metadata": rig.Object{"name": name, "labels": labels}})
	c.must(nil, "kubectl", "-n", name, "wait", "--for=create", "--timeout=2m", "serviceaccount/default")
	return name
}

// scheduled is a pod from rig.Pod that the scheduler places.
func scheduled(pod rig.Object) rig.Object {
	delete(rig.Spec(pod), "nodeName")
	return pod
}

// workload is a Deployment or StatefulSet of one replica, which has the Secret "pull".
func workload(kind, name, image string) rig.Object {
	labels := rig.Object{"app": name}
	return rig.Object{"apiVersion": "apps/v1", "kind": kind, "metadata": rig.Object{"name": name}, "spec": rig.Object{
		"selector": rig.Object{"matchLabels": labels},
		"template": rig.Object{"metadata": rig.Object{"labels": labels}, "spec": rig.Object{
			"hostNetwork": true, "terminationGracePeriodSeconds": 0, "automountServiceAccountToken": false,
			"imagePullSecrets": []rig.Object{{"name": "pull"}}, "containers": []rig.Object{{"name": "main", "image": image}},
		}},
	}}
}

// runs waits until exactly these digests run in the pods of a workload.
func (c cluster) runs(namespace, name string, digests ...string) {
	c.t.Helper()
	c.eventually(func() error {
		running := strings.Fields(c.must(nil, "kubectl", "-n", namespace, "get", "pods", "-l", "app="+name,
			`-o=jsonpath={.items[*].status.containerStatuses[?(@.ready==true)].imageID}`))
		for i, id := range running {
			_, running[i], _ = strings.Cut(id, "@")
		}
		if fmt.Sprint(running) != fmt.Sprint(digests) {
			return fmt.Errorf("%s runs %s, want %s", name, running, digests)
		}
		return nil
	})
}

func (c cluster) doctor(flags ...string) (report string, exitCode int) {
	command := exec.Command(os.Getenv("IMGMETA_BIN"), append([]string{"doctor"}, flags...)...)
	output, err := command.CombinedOutput()
	if exit := new(exec.ExitError); !errors.As(err, &exit) {
		c.check(err)
	}
	return string(output), command.ProcessState.ExitCode()
}

func (c cluster) says(text any, words ...string) {
	c.t.Helper()
	for _, word := range words {
		if !strings.Contains(fmt.Sprint(text), word) {
			c.t.Errorf("%q is not in: %v", word, text)
		}
	}
	if strings.Contains(fmt.Sprint(text), clusterToken) {
		c.t.Errorf("the token is shown in: %v", text)
	}
}

func TestClusterKeepsWorkloadsRunningAndFailsClosed(t *testing.T) {
	c, registry := newCluster(t), rig.NewRegistry(t)
	registry.Login = "team:secret"
	sidekick := rig.Layer(map[string][]byte{"sidekick": c.build("testdata/sidekick")})
	push := func(name, version string) (image, digest string) {
		built := rig.NewImage(fmt.Sprintf(`{"Entrypoint":["/sidekick","wait",%q],"User":"1000"}`, version))
		built.Layers = append(built.Layers, sidekick)
		return registry.Push(name, built.Manifest()), built.Manifest().Digest()
	}
	shop := c.tenant("shop", rig.Object{"imgmeta/admit": "enabled"})
	kubectl := func(input any, args ...string) (string, error) {
		return c.command(input, append([]string{"kubectl", "-n", shop}, args...)...)
	}
	must := func(input any, args ...string) string {
		t.Helper()
		output, err := kubectl(input, args...)
		c.check(err)
		return output
	}
	c.Create(t, "/api/v1/namespaces/shop/secrets", rig.PullSecret("pull", registry.Host, registry.Login))
	web, webDigest := push("team/web:1", "first")
	database, databaseDigest := push("team/database:1", "database")
	must(workload("Deployment", "web", web), "apply", "-f-")
	must(workload("StatefulSet", "database", database), "apply", "-f-")
	c.runs(shop, "web", webDigest)
	c.runs(shop, "database", databaseDigest)

	t.Log("a scale-up after a push mixes no versions, and a replacement outlives its tag")
	push("team/web:1", "second")
	must(nil, "scale", "deployment/web", "--replicas=2")
	registry.Remove("team/database:1")
	must(nil, "delete", "pod/database-0")
	t.Log("a mistyped tag gets a warning at once, and its pods are refused")
	_, err := kubectl(workload("Deployment", "typo", web+"x"), "apply", "-f-", "--warnings-as-errors")
	c.says(err, "Warning", "IMAGE_NOT_FOUND")
	t.Log("a debugger is pinned and runs")
	c.runs(shop, "web", webDigest, webDigest)
	c.runs(shop, "database", databaseDigest)
	debugger, debuggerDigest := push("team/debugger:1", "debugger")
	must(nil, "debug", "database-0", "--image="+debugger, "--container=debugger")
	must(nil, "wait", "pod/database-0", "--timeout=3m", "--for=jsonpath={.status.ephemeralContainerStatuses[0].state.running}")
	c.says(must(nil, "get", "pod/database-0", "-o=jsonpath={.spec.ephemeralContainers[0].image} {.metadata.annotations}"),
		debugger+"@"+debuggerDigest, "main="+databaseDigest, `"imgmeta/users":"main=1000"`, `"imgmeta/replacement":"true"`)
	c.says(must(nil, "get", "deployment/typo", "-o=jsonpath={.status.conditions}"), "denied the request", "IMAGE_NOT_FOUND")
	if report, exitCode := c.doctor(); exitCode != 0 {
		t.Errorf("doctor exits with %d:\n%s", exitCode, report)
	}
	c.pluginConnects(shop)

	t.Log("with no replica, pods are refused, and nothing shows the token")
	c.must(nil, "kubectl", "-n", home, "scale", "deployment/imgmeta", "--replicas=0")
	c.must(nil, "kubectl", "-n", home, "delete", "pods", "--all")
	must(nil, "scale", "deployment/web", "--replicas=3")
	must(nil, "wait", "deployment/web", "--timeout=3m", "--for=condition=ReplicaFailure")
	c.says(must(nil, "get", "deployments,events", "-o=json"), "failed calling webhook")
	report, exitCode := c.doctor()
	c.says(fmt.Sprint(report, " exit ", exitCode), "scaled to 0", "connection refused", "exit 6")
	c.says(c.kubectlImgmeta(os.Getenv("KUBECONFIG"), "images", "-n", shop), "no replica is ready", "working without one", "Deployment/web")

	t.Log("after an uninstall, nothing refuses them")
	c.uninstall()
	must(nil, "scale", "deployment/web", "--replicas=4")
	must(nil, "wait", "deployment/web", "--timeout=3m", "--for=jsonpath={.status.readyReplicas}=4")
	must(nil, "delete", "deployments,statefulsets", "--all", "--wait=false")
}
