package compat

import (
	"fmt"
	"strings"
	"testing"

	"imgmeta.example/rig"
)

// A pod and an image are made to earn every caveat between them.
func TestEveryCaveatReasonRemains(t *testing.T) {
	dir, registry := t.TempDir(), rig.StartRegistry(t)
	tenant := rig.SharedCluster(t).Namespace(t, rig.Unique("test"))
	registry.PullSecret(tenant)
	daemon := serve(t, "--kubeconfig="+tenant.Kubeconfig(), "--no-watch", "--platforms=linux/amd64,linux/arm64",
		"--allow-address="+registry.Host, "--ca-file="+rig.Write(dir, "ca.crt", registry.CA.Cert))
	container := func(name, pullPolicy string, configs map[string]Map) Map {
		return Map{"name": name, "image": registry.Push("team/"+name+":v1", configs).Reference, "imagePullPolicy": pullPolicy}
	}
	app := Map{"Cmd": []string{"/app"}}
	pod := Map{"apiVersion": "v1", "kind": "Pod", "metadata": Map{"name": "app"}, "spec": Map{
		"imagePullSecrets": []Map{{"name": "pull"}},
		"containers": []Map{
			container("differing", "IfNotPresent", map[string]Map{"amd64": app, "arm64": {"Cmd": []string{"/arm"}}}),
			container("ambiguous", "Never", map[string]Map{"386": app}),
		},
	}}
	answer, err := run(t, nil, "pod", "--addr="+daemon.Address(t, "grpc"), "--namespace="+tenant.Name,
		"--output=json", "--filename="+rig.Write(dir, "pod.json", rig.JSON(pod)))
	holds(t, err)
	foreign, err := run(t, nil, "get", "--addr="+daemon.Address(t, "grpc"), "--namespace="+tenant.Name, "--pull-secret=pull",
		"--output=json", registry.Push("team/foreign:v1", map[string]Map{"s390x": app}).Reference)
	holds(t, err)
	answer += foreign

	given := func(reason string) error {
		if !strings.Contains(answer, `"`+reason+`"`) {
			return fmt.Errorf("there is no caveat %s in %s", reason, answer)
		}
		return nil
	}
	for _, row := range rows(t, "caveats.txt") {
		holds(t, given(row[0]))
	}
	breaks(t, given("NEVER_A_CAVEAT"), "NEVER_A_CAVEAT")
}
