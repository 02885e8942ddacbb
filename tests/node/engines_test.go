//go:build cluster

package node

import (
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"imgmeta.example/nodetests/rig"
)

const policies = "../../policies/"

// engine is a policy engine as its makers ship it.
type engine struct {
	name, module, manifest string
	namespace, deployment  string
	// service is forwarded to port on the node.
	service, port string
	// container is merged into that of the Deployment, and args are added to its own.
	container rig.Object
	args      []string
}

var gatekeeper = engine{
	name: "gatekeeper", module: "github.com/open-policy-agent/gatekeeper/v3", manifest: "deploy/gatekeeper.yaml",
	namespace: "gatekeeper-system", deployment: "gatekeeper-controller-manager", service: "gatekeeper-webhook-service", port: "8444",
	// The daemon has 8443. The other two operations belong to the audit's pod, which is left out.
	container: rig.Object{"name": "manager", "ports": nil}, args: []string{"--port=8444", "--operation=status", "--operation=generate"},
}

var kyverno = engine{
	name: "kyverno", module: "github.com/kyverno/kyverno", manifest: "config/install-latest-testing.yaml",
	namespace: "kyverno", deployment: "kyverno-admission-controller", service: "kyverno-svc", port: "9443",
	// Its default list also has loopback, where every Service of this cluster is.
	container: rig.Object{"name": "kyverno"}, args: []string{"--httpBlocklist=169.254.0.0/16"},
}

// builtController skips the test unless scripts/test-policies has built the engine's controller.
func builtController(t *testing.T, e engine) string {
	folder := os.Getenv("IMGMETA_POLICY_ENGINES")
	if folder == "" {
		t.Skip("needs the engines' controllers: run scripts/release-check engines")
	}
	return filepath.Join(folder, e.name+"-controller")
}

func (c cluster) apply(manifests string) {
	c.t.Helper()
	file := c.write(filepath.Join(c.t.TempDir(), "manifests.yaml"), []byte(manifests))
	// A kind is served a moment after its definition, and an engine's webhook a moment after its pod is ready.
	c.eventually(func() error {
		_, err := c.command(nil, "kubectl", "apply", "--server-side", "--force-conflicts", "-f", file)
		return err
	})
}

// installEngine applies the engine's own manifest, with one Deployment, which runs program on the node's network.
func (c cluster) installEngine(e engine, program string) {
	source := c.must(nil, "go", "list", "-C", "../policies/"+e.name, "-m", "-f={{.Dir}}", e.module)
	manifest := string(c.read(filepath.Join(strings.TrimSpace(source), e.manifest)))
	manifest = strings.ReplaceAll(manifest, "pod-security.kubernetes.io/enforce: restricted", "pod-security.kubernetes.io/enforce: privileged")
	var kept []string
	var deployment string
	for document := range strings.SplitSeq(manifest, "\n---\n") {
		if !strings.Contains(document, "\nkind: Deployment\n") {
			kept = append(kept, document)
		} else if strings.Contains(document, "\n  name: "+e.deployment+"\n") {
			deployment = document
		}
	}
	edit := func(kind string, patch any) {
		file := c.write(filepath.Join(c.t.TempDir(), "deployment.yaml"), []byte(deployment))
		deployment = c.must(nil, "kubectl", "patch", "--local", "-f", file, "-o=yaml", "--type="+kind, "--patch="+string(c.json(patch)))
	}
	e.container["image"] = c.push(e.name+":test", "/manager", map[string][]byte{"manager": c.read(program)})
	// On a busy machine it would be restarted before it has started.
	e.container["livenessProbe"], e.container["startupProbe"] = nil, nil
	edit("strategic", rig.Object{"spec": rig.Object{"replicas": 1, "template": rig.Object{"spec": rig.Object{
		"hostNetwork": true, "initContainers": nil, "containers": []rig.Object{e.container}, "terminationGracePeriodSeconds": 0,
		"hostAliases": []rig.Object{{"ip": "127.0.0.1", "hostnames": []string{"imgmeta." + home + ".svc"}}},
	}}}})
	for _, arg := range e.args {
		edit("json", []rig.Object{{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": arg}})
	}
	c.apply(strings.Join(append(kept, deployment), "\n---\n"))
	c.forward(e.namespace, e.service, "443", e.port)
	c.t.Cleanup(func() {
		if c.t.Failed() {
			log, _ := c.command(nil, "kubectl", "-n", e.namespace, "logs", "deployment/"+e.deployment, "--tail=40")
			c.t.Log(log)
		}
	})
	c.must(nil, "kubectl", "-n", e.namespace, "rollout", "status", "deployment/"+e.deployment, "--timeout=10m")
}

// holdsTheRules checks each shipped rule in a namespace, and that a sound workload runs there.
func (c cluster) holdsTheRules(namespace, refuser string) {
	c.t.Helper()
	registry := rig.NewRegistry(c.t)
	registry.Login = "team:secret"
	c.Create(c.t, "/api/v1/namespaces/"+namespace+"/secrets", rig.PullSecret("pull", registry.Host, registry.Login))
	podOf := func(tag, user, labels string, age time.Duration) rig.Object {
		image := rig.NewImage(fmt.Sprintf(`{"Entrypoint":["/app"],"User":%q,"Labels":{%s}}`, user, labels))
		image.Members = append(image.Members, fmt.Sprintf(`"created":%q`, time.Now().Add(-age).Format(time.RFC3339)))
		pod := scheduled(rig.Pod(registry.Push("team/app:"+tag, image.Manifest())))
		rig.Spec(pod)["imagePullSecrets"] = []rig.Object{{"name": "pull"}}
		return pod
	}
	const source, day = `"org.opencontainers.image.source":"https://example.com"`, 24 * time.Hour
	for refusal, pod := range map[string]rig.Object{
		"may run as root":  podOf("root", "", source, day),
		"lacks the label":  podOf("bare", "1000", "", day),
		"in the last 90 d": podOf("old", "1000", source, 91*day),
	} {
		c.eventually(func() error {
			_, err := c.command(pod, "kubectl", "-n", namespace, "create", "--dry-run=server", "-f-")
			if err == nil || !strings.Contains(err.Error(), refusal) || !strings.Contains(err.Error(), refuser) {
				return errors.Join(fmt.Errorf("%s does not say %q", refuser, refusal), err)
			}
			return nil
		})
	}
	sound := podOf("sound", "1000", source, day)
	c.admits(namespace, sound, "{.spec.containers[0].image}", "@sha256:")
	if ran := c.Run(c.t, namespace, sound); ran.Failure != "" {
		c.t.Errorf("the sound pod: %+v", ran)
	}
}

var judgedByEngine = rig.Object{"imgmeta/admit": "enabled", "imgmeta/policies": "enabled"}

func (c cluster) daemonCA() string {
	return c.must(nil, "kubectl", "-n", home, "get", "configmap", "imgmeta."+home+".ca", `-o=jsonpath={.data.ca\.crt}`)
}

func (c cluster) policy(file, caBundle string) string {
	return strings.ReplaceAll(string(c.read(policies+file)), "CA_BUNDLE", caBundle)
}

// Each engine leaves webhooks behind, so each test needs a cluster of its own.
func TestEngineGatekeeper(t *testing.T) {
	program, c := builtController(t, gatekeeper), cluster{newReleases(t)}
	shop := c.tenant("shop", judgedByEngine)
	c.tenant(home, nil)
	c.installEngine(gatekeeper, program)
	ca := c.must(nil, "kubectl", "-n", gatekeeper.namespace, "get", "secret", "gatekeeper-webhook-server-cert", `-o=jsonpath={.data.ca\.crt}`)
	c.Create(t, "/api/v1/namespaces/"+home+"/secrets", rig.Object{"metadata": rig.Object{"name": "gatekeeper"}, "data": rig.Object{"ca.crt": ca}})
	c.installDaemon(rig.Object{"gatekeeper": rig.Object{"caSecret": "gatekeeper"}})

	c.apply(c.policy("gatekeeper/provider.yaml", base64.StdEncoding.EncodeToString([]byte(c.daemonCA()))))
	for _, file := range []string{"template.yaml", "constraints.yaml", "webhook.yaml"} {
		c.apply(c.policy("gatekeeper/"+file, ca))
	}
	c.holdsTheRules(shop, "gatekeeper.sh")
}

func TestEngineKyverno(t *testing.T) {
	program, c := builtController(t, kyverno), cluster{newReleases(t)}
	byFacts, byCall := c.tenant("by-facts", judgedByEngine), c.tenant("by-call", judgedByEngine)
	c.installEngine(kyverno, program)
	c.installDaemon(rig.Object{
		"auth":    rig.Object{"extraAudiences": []string{"kyverno-svc.kyverno.io"}},
		"callers": []rig.Object{{"namespace": kyverno.namespace, "serviceAccount": kyverno.deployment, "namespaces": []string{"*"}}},
	})

	c.apply(c.policy("kyverno/validating-policy.yaml", ""))
	c.holdsTheRules(byFacts, "vpol.validate.kyverno")
	c.must(nil, "kubectl", "delete", "-f", policies+"kyverno/validating-policy.yaml")
	c.apply(c.policy("kyverno/images.yaml", string(c.json(c.daemonCA()))))
	c.holdsTheRules(byCall, `"validate.kyverno`)
}
