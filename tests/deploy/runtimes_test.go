package deploy

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/rig"
)

func TestRegistriesConfReachesTheDaemon(t *testing.T) {
	mirror := rig.StartRegistry(t)
	mirror.PushApp("team/app:v1", "/app")
	home, tenant := newTenant(t, mirror), newNamespace(t)
	conf := "[[registry]]\nlocation = 'mirrored.example'\nblocked = true\n" +
		fmt.Sprintf("[[registry.mirror]]\nlocation = %q\n", mirror.Host) +
		"[[registry]]\nlocation = 'blocked.example'\nblocked = true\n"

	release, _ := installSidecar(home, Map{
		"access":     "read",
		"watchNodes": false,
		"registries": Map{"allow": []string{"*.example"}, "conf": conf, "ca": mirror.CA.Cert, "pullSecret": "pull"},
		// In a pod, a loopback mirror would be the node's.
		"extraArgs": []string{"--allow-address=" + mirror.Host},
	})
	pod := release.Schedule()
	pod.StartDaemon()
	client := sidecarClient(t, pod)

	succeeds(t, lookUp(t, client, podOf(tenant, "mirrored.example/team/app:v1")))
	failsWith(t, lookUp(t, client, podOf(tenant, "blocked.example/app:v1")), imgmeta.ErrImageBlocked)
}

func TestOnOpenShiftTheDaemonMayReadTheMirrorSets(t *testing.T) {
	n := newNamespace(t)
	release, _ := installSidecar(n, Map{"openshift": true})
	granted := rights(t, release, n)
	for _, right := range []string{"list imagedigestmirrorsets", "list imagetagmirrorsets", "list imagecontentsourcepolicies", "get images"} {
		if !slices.Contains(granted, right) {
			t.Errorf("%s is not among %v", right, granted)
		}
	}

	for apis, want := range map[string]bool{"config.openshift.io/v1": true, "other.example/v1": false} {
		rendered, err := rig.Helm(t, nil, "template", rig.ServiceChart, "--api-versions", apis)
		succeeds(t, err)
		equal(t, strings.Contains(rendered, "imagetagmirrorsets"), want)
		equal(t, strings.Contains(rendered, "cri-o"), want)
	}
}

func TestAFolderThatOnlyRootCanReadTakesReadAsRoot(t *testing.T) {
	node := Map{"certsDir": "/var/lib/rancher/k3s/agent/etc/containerd/certs.d"}
	_, err := rig.Helm(t, Map{"imgmeta": Map{"node": node}}, "template", rig.ServiceChart)
	failsSaying(t, err, "only root can read", "readAsRoot")

	node["readAsRoot"] = true
	rendered, err := rig.Helm(t, Map{"imgmeta": Map{"node": node}}, "template", rig.ServiceChart)
	succeeds(t, err)
	for _, want := range []string{"runAsUser: 0", "runAsNonRoot: false", "- ALL"} {
		if !strings.Contains(rendered, want) {
			t.Errorf("the pod lacks %q", want)
		}
	}
}
