//go:build charts

package node

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"imgmeta.example/nodetests/rig"
)

func TestChartOfTheServiceRunsWithTheNodesOwnSettings(t *testing.T) {
	r := newReleases(t)
	mirror, cloud := rig.NewRegistry(t), rig.NewRegistry(t)
	mirror.Login, cloud.Login = "team:secret", "node:secret"
	var outage atomic.Bool
	mirror.Intercept = func(*http.Request) int {
		if outage.Load() {
			return http.StatusServiceUnavailable
		}
		return 0
	}
	app := rig.NewImage(`{"Entrypoint":["/app"]}`).Manifest()
	mirror.Push("team/app:1", app)

	// The one folder that containerd and the daemon both read. Only the mirror knows the origin's images.
	const origin = "origin.test"
	certs := filepath.Join(r.Dir, "certs.d")
	r.write(filepath.Join(certs, origin, "hosts.toml"), fmt.Appendf(nil, "server = %q\n", "http://"+mirror.Host))
	plugin := r.write(filepath.Join(r.Dir, "chart-plugins", "sidekick"), r.build("testdata/sidekick"))
	pluginConfig := r.write(filepath.Join(r.Dir, "chart-plugins.json"), r.json(rig.Object{
		"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": []rig.Object{{
			"name": "sidekick", "matchImages": []string{cloud.Host}, "args": []string{"plugin", cloud.Host, string(cloud.Login)},
			"defaultCacheDuration": "1m", "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
		}},
	}))

	values := r.daemonValues(9465, cloud, mirror)
	values["node"] = rig.Object{"certsDir": certs, "plugins": rig.Object{"binDir": filepath.Dir(plugin), "configFile": pluginConfig}}
	home, shop := r.installService(values, "pin", "pullable"), r.namespace(rig.Object{"imgmeta/admit": "enabled"})
	r.Create(t, "/api/v1/namespaces/"+shop+"/secrets", rig.PullSecret("pull", origin, mirror.Login))
	pod := rig.Pod(origin + "/team/app:1")
	rig.Spec(pod)["imagePullSecrets"] = []rig.Object{{"name": "pull"}}
	const image = "{.spec.containers[0].image}"

	// A mirrored image is pinned to what the node then runs.
	r.admits(shop, pod, image, origin+"/team/app:1@"+app.Digest())
	if ran := r.Run(t, shop, pod); ran.Failure != "" || ran.Digest != app.Digest() {
		t.Errorf("the pinned pod: %+v", ran)
	}
	_, err := r.command(rig.Pod(origin+"/team/app:1"), "kubectl", "-n", shop, "create", "-f-")
	if err == nil || !strings.Contains(err.Error(), "denied the request") {
		t.Errorf("with no pull secret: %v", err)
	}

	// The node's plugin runs in the daemon's container.
	r.admits(shop, rig.Pod(cloud.Push("team/cloud:1", app)), image, "@"+app.Digest())

	// The container restarts during an outage, and still knows the image.
	outage.Store(true)
	r.must(nil, "kubectl", "-n", home, "exec", "imgmeta", "--", "/node/plugins/sidekick", "stop")
	r.must(nil, "kubectl", "-n", home, "wait", "--for=jsonpath={.status.containerStatuses[0].restartCount}=1", "--timeout=3m", "pod/imgmeta")
	r.must(nil, "kubectl", "-n", home, "wait", "--for=condition=Ready", "--timeout=3m", "pod/imgmeta")
	r.admits(shop, pod, image, "@"+app.Digest())

	if table := r.must(nil, "kubectl", "-n", home, "exec", "imgmeta", "--", "imgmeta", "bindings", "--namespace", home); !strings.Contains(table, "imgmeta:test") {
		t.Errorf("its own Deployment is not listed:\n%s", table)
	}
}
