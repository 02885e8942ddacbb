package node

import (
	"bufio"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"imgmeta.example/nodetests/rig"
)

func TestTheNodeRunsTheAdmittedImageThoughItsTagHasMoved(t *testing.T) {
	node, registry := rig.Connect(t), rig.NewRegistry(t)
	registry.Login = "team:secret"
	admitted := rig.Index(rig.NewImage(`{"Entrypoint":["/app","admitted"]}`).Entry())
	pod := rig.Pod(registry.Push("team/app:1", admitted))
	pod["metadata"].(rig.Object)["labels"] = rig.Object{"admit": "yes"}
	rig.Spec(pod)["imagePullSecrets"] = []rig.Object{{"name": "admission"}}
	// With no scheduler, the test binds the pod. The kubelet then checks the affinity itself.
	delete(rig.Spec(pod), "nodeName")
	const namespace = "/api/v1/namespaces/default"
	node.Create(t, namespace+"/secrets", rig.PullSecret("admission", registry.Host, registry.Login))

	registerWebhook(t, node)
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
		body, err := node.Call(t.Context(), http.MethodPost, namespace+"/pods?dryRun=All", pod)
		if err != nil {
			t.Fatal(err)
		}
		tried, _ := io.ReadAll(body)
		body.Close()
		if strings.Contains(string(tried), admitted.Digest()) && strings.Contains(string(tried), "kubernetes.io/arch") {
			break
		}
		if time.Now().After(deadline) {
			t.Fatalf("the webhook changed nothing: %s", tried)
		}
	}
	name := node.Create(t, namespace+"/pods", pod)

	registry.Push("team/app:1", rig.NewImage(`{"Entrypoint":["/app","moved"]}`).Manifest())
	node.Create(t, namespace+"/pods/"+name+"/binding", rig.Object{
		"metadata": rig.Object{"name": name}, "target": rig.Object{"kind": "Node", "name": "node"},
	})
	ran := node.Wait(t, "default", name)
	if ran.Digest != admitted.Digest() || !slices.Equal(ran.Argv, []string{"/app", "admitted"}) {
		t.Errorf("the node ran %+v", ran)
	}
}

// registerWebhook starts a daemon, and has the API server send it the pods labelled admit=yes.
func registerWebhook(t *testing.T, node *rig.Node) {
	const token = "0123456789abcdef"
	file := func(name string, content []byte) string {
		path := filepath.Join(t.TempDir(), name)
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		return "--" + name + "=" + path
	}
	// httptest has a certificate for loopback at hand.
	lender := httptest.NewTLSServer(nil)
	lender.Close()
	key, err := x509.MarshalPKCS8PrivateKey(lender.TLS.Certificates[0].PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: lender.Certificate().Raw})

	command := exec.CommandContext(t.Context(), os.Getenv("IMGMETA_BIN"), "serve", "--log-format=json", "--no-watch",
		"--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0", "--http-listen=127.0.0.1:0",
		"--kubeconfig="+filepath.Join(node.Dir, "kubeconfig"), "--plain-http=127.0.0.1", "--allow-address=127.0.0.1",
		"--admit=pin,platforms,pullable", "--admit-on-outage=deny", file("admit-token-file", []byte(token)),
		file("tls-cert-file", certificate), file("tls-key-file", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
	command.Env = []string{}
	log, err := command.StderrPipe()
	if err == nil {
		err = command.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = command.Wait() })
	var line struct{ Server, Address string }
	for lines := bufio.NewScanner(log); line.Server != "http"; {
		if !lines.Scan() || json.Unmarshal(lines.Bytes(), &line) != nil {
			t.Fatalf("the daemon did not start: %s", lines.Text())
		}
	}
	go func() { _, _ = io.Copy(io.Discard, log) }()

	node.Create(t, "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations", rig.Object{
		"metadata": rig.Object{"generateName": "imgmeta-"},
		"webhooks": []rig.Object{{
			"name":           "admission.imgmeta.test",
			"clientConfig":   rig.Object{"url": "https://" + line.Address + "/admission/" + token, "caBundle": certificate},
			"objectSelector": rig.Object{"matchLabels": rig.Object{"admit": "yes"}},
			"rules": []rig.Object{{
				"apiGroups": []string{""}, "apiVersions": []string{"v1"}, "resources": []string{"pods"}, "operations": []string{"CREATE"},
			}},
			"admissionReviewVersions": []string{"v1"}, "sideEffects": "None", "timeoutSeconds": 30,
		}},
	})
}
