package deploy

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/yaml"

	"imgmeta.example/rig"
)

// exampleDocuments decodes a file of examples/scanner.
func exampleDocuments(t *testing.T, name string) (documents []Map) {
	t.Helper()
	text := string(rig.Must(os.ReadFile(filepath.Join("../../examples/scanner", name))))
	for document := range strings.SplitSeq(text, "\n---\n") {
		var object Map
		succeeds(t, yaml.Unmarshal([]byte(document), &object))
		documents = append(documents, object)
	}
	return documents
}

func TestExampleScannerRunsTrivyWithNoRightToSecrets(t *testing.T) {
	trivy, registry := rig.Program(t, "trivy"), rig.StartRegistry(t)
	image := registry.PushApp("team/app:v1", "/app")
	home, scanning, shop := newNamespace(t), newNamespace(t), newTenant(t, registry)
	shop.Must(t, "POST", shop.Path("pods"), podOf(shop, image.Reference, "pull"), nil)

	// The chart's own certificate is not for a loopback address.
	ca := rig.NewCA()
	home.Secret("serving", ca.Issue("imgmeta").Data())
	scanning.Create("configmaps", "imgmeta.imgmeta-system.ca", Map{"data": Map{"ca.crt": ca.Cert}})
	values := exampleDocuments(t, "values.yaml")[0]
	values["callers"].([]any)[0].(Map)["namespace"] = scanning.Name
	values["imgmeta"], values["tls"] = registry.Values(nil), Map{"secret": "serving"}
	daemon := home.Install(rig.ServiceChart, values).Schedule().StartDaemon()

	objects := exampleDocuments(t, "scanner.yaml")
	equal(t, len(objects), 2)
	scanning.Must(t, "POST", scanning.Path("serviceaccounts"), objects[0], nil)
	scanning.Must(t, "POST", scanning.Path("apps/v1/deployments"), objects[1], nil)
	scanner := &rig.Release{Namespace: scanning, Name: "scanner"}
	equal(t, rights(t, scanner, shop), []string{"get images", "get layers", "list bindings", "watch bindings"})

	// Other tests share the cluster, and a report on vulnerabilities would need Trivy's database.
	pod := scanner.Schedule()
	here := strings.NewReplacer("--all-namespaces", "--namespace="+shop.Name, "--format=json", "--format=cyclonedx",
		"imgmeta.imgmeta-system.svc:50051", daemon.Address(t, "grpc"), "imgmeta.imgmeta-system.svc:8443", daemon.Address(t, "http"))
	args := slices.Clone(pod.Container("scanner").Args)
	for i, arg := range args {
		args[i] = here.Replace(pod.Localize("scanner", arg))
	}
	running := rig.Start(t, []string{"PATH=" + filepath.Dir(trivy), "HOME=" + t.TempDir(), "HTTPS_PROXY=http://" + rig.FreeAddress(),
		"TRIVY_SKIP_VERSION_CHECK=true", "TRIVY_DISABLE_TELEMETRY=true"}, rig.Daemon(t), args...)
	running.Await(t, func() error {
		if _, report, _ := strings.Cut(running.Output(), `"bomFormat": "CycloneDX"`); !strings.Contains(report, image.Digest) {
			return fmt.Errorf("no report on %s", image.Digest)
		}
		return nil
	})
	running.Terminate(t)
}

func TestTheRightToLayersIsGivenOnlyWhereAskedFor(t *testing.T) {
	home, callers, shop, bank := newNamespace(t), newNamespace(t), newNamespace(t), newNamespace(t)
	callers.Create("serviceaccounts", "scanner", Map{})
	values := Map{"callers": []Map{
		{"namespace": callers.Name, "serviceAccount": "scanner", "namespaces": []string{shop.Name}, "layers": true},
		{"namespace": callers.Name, "serviceAccount": "scanner", "namespaces": []string{bank.Name}},
	}}
	_, err := rig.Helm(t, values, "template", rig.ServiceChart)
	failsSaying(t, err, "needs serveImages")

	values["serveImages"] = true
	home.Install(rig.ServiceChart, values)
	scanner := &rig.Release{Namespace: callers, Name: "scanner"}
	rig.Eventually(t, func() error {
		if !slices.Contains(rights(t, scanner, shop), "get layers") {
			return fmt.Errorf("no right to layers in %s", shop.Name)
		}
		return nil
	})
	equal(t, slices.Contains(rights(t, scanner, bank), "get layers"), false)
}
