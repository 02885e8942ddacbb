//go:build charts

package node

import (
	"encoding/json"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"imgmeta.example/nodetests/rig"
)

func TestChartOfTheExampleRunsBesideASecondInjector(t *testing.T) {
	r := newReleases(t)
	registry := rig.NewRegistry(t)
	registry.Login = "team:secret"
	app := rig.NewImage(`{"Entrypoint":["/app","--home=$(HOME)"],"Cmd":["serve"],"User":"1000"}`).Manifest()
	image := registry.Push("team/app:1", app)
	wrapperImage := r.push("webhook:test", "/webhook", map[string][]byte{"webhook": r.build("../../examples/webhook")})
	second := secondInjector{
		image:       r.push("sidekick:test", "/sidekick", map[string][]byte{"sidekick": r.build("testdata/sidekick")}),
		entrypoints: map[string][]any{wrapperImage: {"/webhook"}, image: {"/app", "--home=$$(HOME)"}},
		cmds:        map[string][]any{image: {"serve"}},
	}

	home, dir := r.namespace(nil), t.TempDir()
	certificate, key := filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key")
	r.must(nil, "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=webhook",
		"-addext", "subjectAltName=DNS:imgmeta-webhook."+home+".svc", "-out", certificate, "-keyout", key)
	r.must(nil, "kubectl", "-n", home, "create", "secret", "tls", "serving", "--cert", certificate, "--key", key)
	r.install(home, "imgmeta-webhook", "../../examples/webhook/chart", rig.Object{
		"image":   rig.Object{"repository": r.images.Host + "/webhook", "tag": "test"},
		"tls":     rig.Object{"secret": "serving", "caBundle": string(r.read(certificate))},
		"imgmeta": r.daemonValues(9464, registry),
		// On the node's network, the kubelet has the default port.
		"containerPort": 8443,
	})
	r.forward(home, "imgmeta-webhook", "443", "8443")
	r.installService(r.daemonValues(9465, registry), "pin")

	// The API server calls webhooks in the order of their names.
	for _, name := range []string{"called-first", "last-called"} {
		shop := r.namespace(rig.Object{"imgmeta.example/inject": "enabled", "imgmeta/admit": "enabled"})
		second.register(r, name, shop)
		r.Create(t, "/api/v1/namespaces/"+shop+"/secrets", rig.PullSecret("pull", registry.Host, registry.Login))
		r.must(nil, "kubectl", "-n", shop, "create", "secret", "generic", "database", "--from-literal=password=hunter2")
		pod := rig.Pod(image)
		rig.Spec(pod)["imagePullSecrets"] = []rig.Object{{"name": "pull"}}
		rig.Spec(pod)["securityContext"] = rig.Object{"runAsUser": 0}
		rig.Spec(pod)["volumes"] = []rig.Object{{"name": "database", "secret": rig.Object{"secretName": "database"}}}
		rig.Container(pod)["env"] = []rig.Object{{"name": "PASSWORD", "value": "secretfile:/database/password"}}
		rig.Container(pod)["volumeMounts"] = []rig.Object{{"name": "database", "mountPath": "/database"}}
		pinned := image + "@" + app.Digest()
		r.admits(shop, pod, "{.spec.containers[0]}", pinned, "/example-wrapper/run", secondInjectorPath)

		created := r.Create(t, "/api/v1/namespaces/"+shop+"/pods", pod)
		ran := r.Wait(t, shop, created)
		if !slices.Equal(ran.Argv, []string{"/app", "--home=$(HOME)", "serve"}) || ran.Digest != app.Digest() ||
			!slices.Contains(ran.Env, "PASSWORD=hunter2") || !slices.Contains(ran.Env, "WRAPPED=+") {
			t.Errorf("%s: %+v\n%s", name, ran, r.must(nil, "kubectl", "-n", shop, "get", "pod", created, "-o=yaml"))
		}

		// As when the pod's manifest is applied again.
		stored := r.must(nil, "kubectl", "-n", shop, "set", "image", "pod/"+created, "main="+image, "-o=jsonpath={.spec.containers[0].image}")
		if stored != pinned {
			t.Errorf("%s: after an update, the image is %s", name, stored)
		}
	}
}

const secondInjectorPath = "/second/run"

// secondInjector does what others do to trip a wrapper up. It puts its own init containers first, gives one
// of them the application's variables and mounts, and wraps every container, moving its command into its args.
type secondInjector struct {
	image string
	// By image, in place of a look-up.
	entrypoints, cmds map[string][]any
}

func (s secondInjector) register(r *releases, name, namespace string) {
	server := httptest.NewTLSServer(s)
	r.t.Cleanup(server.Close)
	r.Create(r.t, "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations", rig.Object{
		"metadata": rig.Object{"name": name},
		"webhooks": []rig.Object{{
			"name": "second.injector.test", "admissionReviewVersions": []string{"v1"}, "sideEffects": "None", "reinvocationPolicy": "IfNeeded",
			"clientConfig":      rig.Object{"url": server.URL, "caBundle": pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})},
			"namespaceSelector": rig.Object{"matchLabels": rig.Object{"kubernetes.io/metadata.name": namespace}},
			"rules": []rig.Object{{
				"apiGroups": []string{""}, "apiVersions": []string{"v1"}, "resources": []string{"pods"}, "operations": []string{"CREATE"},
			}},
		}},
	})
}

func (s secondInjector) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	var review struct {
		Request struct {
			UID    string
			Object struct{ Spec rig.Object }
		}
	}
	if err := json.NewDecoder(request.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	s.inject(review.Request.Object.Spec)
	patch, _ := json.Marshal([]rig.Object{{"op": "replace", "path": "/spec", "value": review.Request.Object.Spec}})
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(rig.Object{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": rig.Object{
		"uid": review.Request.UID, "allowed": true, "patchType": "JSONPatch", "patch": patch,
	}})
}

func (s secondInjector) inject(spec rig.Object) {
	list := func(object rig.Object, key string) []any {
		items, _ := object[key].([]any)
		return slices.Clone(items)
	}
	mount := rig.Object{"name": "second", "mountPath": filepath.Dir(secondInjectorPath)}
	if !slices.ContainsFunc(list(spec, "volumes"), func(v any) bool { return v.(rig.Object)["name"] == "second" }) {
		app := list(spec, "containers")[0].(rig.Object)
		spec["volumes"] = append(list(spec, "volumes"), rig.Object{"name": "second", "emptyDir": rig.Object{}})
		spec["initContainers"] = append([]any{
			rig.Object{"name": "second", "image": s.image, "args": []any{"install", secondInjectorPath}, "volumeMounts": []any{mount}},
			rig.Object{"name": "agent", "image": app["image"], "env": app["env"], "volumeMounts": app["volumeMounts"]},
		}, list(spec, "initContainers")...)
	}
	for _, item := range append(list(spec, "initContainers"), list(spec, "containers")...) {
		container := item.(rig.Object)
		command, args := list(container, "command"), list(container, "args")
		if container["name"] == "second" || slices.Contains(slices.Concat(command, args), any(secondInjectorPath)) {
			continue
		}
		if image, _, _ := strings.Cut(container["image"].(string), "@"); len(command) == 0 {
			if command = s.entrypoints[image]; len(args) == 0 {
				args = s.cmds[image]
			}
		}
		container["command"], container["args"] = []any{secondInjectorPath, "exec"}, slices.Concat(command, args)
		container["volumeMounts"] = append(list(container, "volumeMounts"), mount)
	}
}
