package deploy

import (
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/rig"
)

const enforcedToken = "averysecretvalueinthewebhookspath"

// enforced is a release whose daemon the API server reaches, and a namespace in which it is enabled.
type enforced struct {
	t        *testing.T
	registry *rig.Registry
	release  *rig.Release
	daemon   *rig.Process
	shop     rig.Namespace
	app      rig.Image
	// labels are those that the objectSelector asks of a pod.
	labels map[string]string
}

func newEnforced(t *testing.T, admission Map) *enforced {
	e := &enforced{t: t, registry: rig.StartRegistry(t)}
	e.app, e.shop = e.registry.PushApp("team/app:v1", "/app"), newTenant(t, e.registry)
	values := Map{"enabled": true, "admit": []string{"pin", "platforms", "pullable"}, "token": enforcedToken}
	maps.Copy(values, admission)
	if selector, ok := admission["objectSelector"].(Map); ok {
		e.labels, _ = selector["matchLabels"].(map[string]string)
	}
	e.release = newNamespace(t).Install(rig.ServiceChart, Map{"imgmeta": e.registry.Values(nil), "admission": values})
	e.daemon = e.release.Schedule().StartDaemon()
	e.release.Forward("https", e.daemon.Address(t, "http"))
	label(t, e.shop, "imgmeta/admit", "enabled")
	// The API server reads the two configurations and the label from caches.
	rig.Eventually(t, func() error {
		if pod, err := e.try(e.pod()); err != nil || pod.Annotations["imgmeta/seal"] == "" {
			return fmt.Errorf("the pod is not sealed: %v", err)
		}
		unpullable := e.pod()
		unpullable.Spec.ImagePullSecrets = nil
		if _, err := e.try(unpullable); err == nil {
			return errors.New("a pod with no pull secret is admitted")
		}
		return nil
	})
	return e
}

func label(t *testing.T, n rig.Namespace, key string, value any) {
	t.Helper()
	n.Must(t, "PATCH", "/api/v1/namespaces/"+n.Name, Map{"metadata": Map{"labels": Map{key: value}}}, nil)
}

func (e *enforced) pod() *corev1.Pod {
	pod := podOf(e.shop, e.app.Reference, "pull")
	pod.Labels = e.labels
	return pod
}

func (e *enforced) try(pod *corev1.Pod) (stored corev1.Pod, err error) {
	err = e.shop.Do("POST", e.shop.Path("pods?dryRun=All"), pod, &stored)
	return stored, err
}

func (e *enforced) create(pod *corev1.Pod) (stored corev1.Pod) {
	e.t.Helper()
	e.shop.Must(e.t, "POST", e.shop.Path("pods"), pod, &stored)
	return stored
}

func (e *enforced) patch(path string, patch Map) (stored corev1.Pod, err error) {
	err = e.shop.Do("PATCH", e.shop.Path("pods/"+path), patch, &stored)
	return stored, err
}

// debug adds an ephemeral container, and returns its environment.
func (e *enforced) debug(pod corev1.Pod, image string, env ...corev1.EnvVar) (map[string]string, error) {
	added := renamed(pod.Spec.Containers[0], rig.Unique("debug"))
	added.Image, added.Env = image, env
	stored, err := e.patch(pod.Name+"/ephemeralcontainers", Map{"spec": Map{"ephemeralContainers": []corev1.Container{added}}})
	variables := map[string]string{}
	for _, container := range stored.Spec.EphemeralContainers {
		for _, variable := range container.Env {
			if container.Name == added.Name {
				variables[variable.Name] += strings.TrimPrefix(variable.Value, added.Name+"=")
			}
		}
	}
	return variables, err
}

// inject registers a mutating webhook for pods with the label inject=NAME. Its name sorts after imgmeta's.
func (e *enforced) inject(name, reinvocation string, patch func(corev1.Pod) []Map) {
	t := e.t
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		var pod corev1.Pod
		if json.NewDecoder(r.Body).Decode(&review) != nil || json.Unmarshal(review.Request.Object.Raw, &pod) != nil {
			t.Error("the API server sent no pod")
			return
		}
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true,
			Patch: []byte(rig.JSON(patch(pod))), PatchType: new(admissionv1.PatchTypeJSONPatch)}
		_, _ = io.WriteString(w, rig.JSON(review))
	}))
	t.Cleanup(server.Close)
	configuration := rig.Unique("zzz")
	e.shop.Must(t, "POST", mutating, Map{"metadata": Map{"name": configuration}, "webhooks": []Map{{
		"name": "injector.example.test", "admissionReviewVersions": []string{"v1"}, "sideEffects": "None", "reinvocationPolicy": reinvocation,
		"clientConfig":   Map{"url": server.URL, "caBundle": pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})},
		"objectSelector": Map{"matchLabels": Map{"inject": name}},
		"rules":          []Map{{"apiGroups": []string{""}, "apiVersions": []string{"v1"}, "resources": []string{"pods"}, "operations": []string{"CREATE"}}},
	}}}, nil)
	t.Cleanup(func() { e.shop.Must(t, "DELETE", mutating+configuration, nil, nil) })
}

func annotating(key string, value any) Map {
	return Map{"metadata": Map{"annotations": Map{key: value}}}
}

func withImage(image string) Map {
	return Map{"spec": Map{"containers": []Map{{"name": "app", "image": image}}}}
}

// refused waits for a refusal with these words, and checks that it shows no token.
func refused(t *testing.T, try func() error, words ...string) {
	t.Helper()
	var err error
	rig.Eventually(t, func() error {
		if err = try(); err == nil {
			return errors.New("it is admitted")
		}
		return nil
	})
	failsSaying(t, err, words...)
	equal(t, strings.Contains(err.Error(), enforcedToken), false)
}

func second[T any](_ T, err error) error { return err }

func TestATenantCannotForgeFacts(t *testing.T) {
	e := newEnforced(t, Map{"objectSelector": Map{"matchExpressions": []Map{{"key": "exempt", "operator": "DoesNotExist"}}}})
	const users, forged = "imgmeta/users", "app=4242"
	forger := func(labels map[string]string) *corev1.Pod {
		pod := e.pod()
		pod.Labels, pod.Annotations = labels, map[string]string{users: forged, "imgmeta/replacement": "true", "imgmeta/policy": "created"}
		return pod
	}
	next := e.registry.PushApp("team/app:v2", "/next")

	asked := forger(nil)
	asked.Spec.Containers = append(asked.Spec.Containers, renamed(asked.Spec.Containers[0], "helper"))
	running := e.create(asked)
	facts := running.Annotations
	user := fmt.Sprint(*running.Spec.Containers[0].SecurityContext.RunAsUser)
	equal(t, facts["imgmeta/digests"], "app="+e.app.Digest+",helper="+e.app.Digest)
	equal(t, facts[users], "app="+user+",helper="+user)
	equal(t, facts["imgmeta/platforms"], "app=linux/amd64,helper=linux/amd64")
	equal(t, []string{facts["imgmeta/replacement"], facts["imgmeta/policy"]}, []string{"", "created"})
	equal(t, rig.Must(e.try(forger(map[string]string{"exempt": "yes"}))).Annotations, map[string]string{"imgmeta/policy": "created"})

	for _, path := range []string{running.Name, running.Name + "/status"} {
		for _, value := range []any{forged, nil} {
			equal(t, rig.Must(e.patch(path, annotating(users, value))).Annotations, facts)
		}
	}
	e.shop.Must(t, "POST", e.shop.Path("pods/"+running.Name+"/binding"), Map{
		"metadata": Map{"name": running.Name, "annotations": Map{users: forged}}, "target": Map{"name": "node"},
	}, nil)
	equal(t, rig.Get[corev1.Pod](e.shop, "pods/"+running.Name).Annotations, facts)
	// As a second `kubectl apply` does.
	equal(t, rig.Must(e.patch(running.Name, withImage(e.app.Reference))).Annotations, facts)
	equal(t, rig.Must(e.patch(running.Name, withImage(next.Reference))).Annotations["imgmeta/digests"], "app="+next.Digest+",helper="+e.app.Digest)
	env := rig.Must(e.debug(running, next.Reference, corev1.EnvVar{Name: "imgmeta.users", Value: "4242"}, corev1.EnvVar{Name: "OWN", Value: "kept"}))
	equal(t, []string{env["imgmeta.digests"], env["imgmeta.users"], env["OWN"]}, []string{next.Digest, user, "kept"})

	e.inject("forge", "IfNeeded", func(corev1.Pod) []Map {
		return []Map{{"op": "add", "path": "/metadata/annotations/imgmeta~1users", "value": forged}}
	})
	refused(t, func() error { return second(e.try(forger(map[string]string{"inject": "forge"}))) }, "denied the request", "not those that the daemon wrote")

	e.daemon.Kill()
	equal(t, len(rig.Must(e.try(e.pod())).Annotations), 0)
	succeeds(t, second(e.patch(running.Name, annotating("note", "any"))))
	succeeds(t, second(e.debug(running, next.Reference)))
	for _, try := range []func() error{
		func() error { return second(e.try(forger(nil))) },
		func() error { return second(e.try(forger(map[string]string{"exempt": "yes"}))) },
		func() error { return second(e.patch(running.Name, annotating(users, forged))) },
		func() error { return second(e.patch(running.Name+"/status", annotating(users, forged))) },
		// The facts would describe the last image.
		func() error { return second(e.patch(running.Name, withImage(e.app.Reference))) },
		func() error {
			return second(e.debug(running, next.Reference, corev1.EnvVar{Name: "imgmeta.users", Value: "4242"}))
		},
	} {
		refused(t, try, `failed calling webhook "reset.`)
	}
}

func TestFailingClosedNeedsNoFlagAndShowsNoToken(t *testing.T) {
	e := newEnforced(t, Map{"failurePolicy": "Fail"})
	running := e.create(e.pod())
	missing := e.registry.Host + "/team/app:missing"
	refused(t, func() error { return second(e.patch(running.Name, withImage(missing))) }, "IMAGE_NOT_FOUND")
	refused(t, func() error { return second(e.debug(running, missing)) }, "IMAGE_NOT_FOUND")
	equal(t, rig.Must(e.debug(running, e.app.Reference))["imgmeta.digests"], e.app.Digest)

	t.Run("a pod is judged as a later webhook leaves it", func(t *testing.T) {
		e.inject("gateway", "Never", func(corev1.Pod) []Map {
			return []Map{
				{"op": "replace", "path": "/spec/containers/0/image", "value": e.app.Reference},
				{"op": "add", "path": "/spec/imagePullSecrets", "value": []Map{{"name": "pull"}}},
			}
		})
		// No such reference is sent to any registry.
		gateway := podOf(e.shop, "AUTO")
		gateway.Labels = map[string]string{"inject": "gateway"}
		rig.Eventually(t, func() error { return second(e.try(gateway)) })
		equal(t, rig.Must(e.try(gateway)).Spec.Containers[0].Image, e.app.Pinned())
	})

	t.Run("a stranger learns nothing, even with a pod's seal", func(t *testing.T) {
		// It has no reason to check whom it asks.
		stranger := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}
		ask := func(namespace string, pod corev1.Pod) string {
			review := Map{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": Map{
				"uid": "1", "operation": "CREATE", "namespace": namespace, "object": pod, "userInfo": Map{"username": "admin"},
				"kind": Map{"version": "v1", "kind": "Pod"},
			}}
			response := rig.Must(stranger.Post("https://"+e.daemon.Address(t, "http")+"/sealed", "application/json", strings.NewReader(rig.JSON(review))))
			defer response.Body.Close()
			return string(rig.Must(io.ReadAll(response.Body)))
		}
		naming := func(pod corev1.Pod, image string) corev1.Pod {
			changed := pod.DeepCopy()
			changed.Spec.Containers[0].Image = image
			return *changed
		}
		other := e.registry.PushApp("team/other:v1", "/other").Reference
		for _, pod := range []corev1.Pod{*e.pod(), running} {
			answer := ask(e.shop.Name, naming(pod, other))
			equal(t, strings.Contains(answer, `"allowed":false`), true)
			equal(t, ask(e.shop.Name, naming(pod, missing)), answer)
			equal(t, ask("no-such-namespace", naming(pod, other)), answer)
		}
		borrowing := running.DeepCopy()
		borrowing.Spec.ImagePullSecrets[0].Name = "another"
		failsSaying(t, errors.New(ask(e.shop.Name, *borrowing)), "changed after")
		failsSaying(t, errors.New(ask(e.shop.Name, running)), `"allowed":true`)
	})

	e.daemon.Kill()
	for _, try := range []func() error{
		func() error { return second(e.try(e.pod())) },
		func() error { return second(e.patch(running.Name, withImage(missing))) },
		func() error { return second(e.debug(running, e.app.Reference)) },
	} {
		refused(t, try, "failed calling webhook")
	}
	succeeds(t, second(e.patch(running.Name, Map{"metadata": Map{"labels": Map{"edited": "yes"}}})))
	t.Run("the alert fires on what the API server counted", func(t *testing.T) { alertsOnUnreachable(t, e.shop.Cluster) })

	e.release.Uninstall()
	rig.Eventually(t, func() error { return second(e.try(e.pod())) })
	rig.Eventually(t, func() error { return second(e.patch(running.Name, withImage(missing))) })
}

// alertsOnUnreachable has promtool evaluate the rules over the API server's own series for this webhook, as if they kept rising.
func alertsOnUnreachable(t *testing.T, cluster *rig.Cluster) {
	metrics := rig.Must(exec.Command(rig.Program(t, "kubectl"), "--kubeconfig="+cluster.Kubeconfig(), "get", "--raw=/metrics").Output())
	var series []Map
	for line := range strings.Lines(string(metrics)) {
		if name, _, _ := strings.Cut(line, " "); strings.HasPrefix(name, "apiserver_admission_webhook_") && strings.Contains(name, "_count{") {
			series = append(series, Map{"series": name, "values": "0+1x20"})
		}
	}
	rules := rig.Must(filepath.Abs(rig.LibraryChart + "/files/alerts.yaml"))
	promtool(t, "test", "rules", rig.Write(t.TempDir(), "test.yaml", rig.JSON(Map{"rule_files": []string{rules}, "tests": []Map{{
		"interval": "1m", "input_series": series, "promql_expr_test": []Map{{
			// Under Fail, the first is passed over and the second refuses.
			"expr":      `count(count by (hook) (label_replace(ALERTS{alertstate="firing",name=~"(mutate|validate).*"}, "hook", "$1", "name", "([a-z]+).*")))`,
			"eval_time": "20m", "exp_samples": []Map{{"labels": "{}", "value": 2}},
		}},
	}}})))
}

// kubectl returns what it prints, warnings included.
func kubectl(t *testing.T, n rig.Namespace, input any, args ...string) (string, error) {
	command := exec.Command(rig.Program(t, "kubectl"), append([]string{"--kubeconfig=" + n.Kubeconfig(), "-n", n.Name, "--cache-dir=" + t.TempDir()}, args...)...)
	command.Stdin = strings.NewReader(rig.JSON(input))
	output, err := command.CombinedOutput()
	return string(output), err
}

func TestTheLabelPicksEachNamespacesMode(t *testing.T) {
	e := newEnforced(t, Map{"failurePolicy": "Fail", "objectSelector": Map{"matchExpressions": []Map{{"key": "exempt", "operator": "NotIn", "values": []string{"yes"}}}}})
	missing := e.registry.Host + "/team/app:missing"
	// It returns the warnings, or else the refusal.
	create := func(n rig.Namespace, path string, object any) string {
		output, _ := kubectl(t, n, object, "create", "-f-", "--raw="+n.Path(path+"?dryRun=All"))
		told, _, _ := strings.Cut(output, `{"kind"`)
		return told
	}
	template := func(labels Map) Map {
		return Map{"metadata": Map{"labels": labels}, "spec": rig.PodSpec(missing, "pull")}
	}
	deployment := func(labels Map) Map {
		return Map{"metadata": Map{"name": "web"}, "spec": Map{"selector": Map{"matchLabels": labels}, "template": template(labels)}}
	}
	job := template(nil)
	job["spec"] = func(spec corev1.PodSpec) any { spec.RestartPolicy = "Never"; return spec }(rig.PodSpec(missing, "pull"))
	cronJob := Map{"metadata": Map{"name": "nightly"}, "spec": Map{"schedule": "@daily", "jobTemplate": Map{"spec": Map{"template": job}}}}

	warned, audited := newTenant(t, e.registry), newTenant(t, e.registry)
	label(t, audited, "imgmeta/admit", "audit")
	label(t, warned, "imgmeta/admit", "warn")
	rig.Eventually(t, func() error {
		if told := create(warned, "pods", podOf(warned, missing, "pull")); !strings.Contains(told, "Warning") || !strings.Contains(told, "IMAGE_NOT_FOUND") {
			return fmt.Errorf("the author is told %q", told)
		}
		return nil
	})
	for _, n := range []rig.Namespace{e.shop, warned} {
		failsSaying(t, errors.New(create(n, "apps/v1/deployments", deployment(Map{"app": "web"}))), "Warning", "IMAGE_NOT_FOUND")
		failsSaying(t, errors.New(create(n, "batch/v1/cronjobs", cronJob)), "Warning", "IMAGE_NOT_FOUND")
		equal(t, create(n, "apps/v1/deployments", deployment(Map{"exempt": "yes"})), "")
	}
	equal(t, create(audited, "apps/v1/deployments", deployment(Map{"app": "web"})), "")
	audited.Must(t, "POST", audited.Path("pods"), podOf(audited, missing, "pull"), nil)
	e.daemon.Await(t, func() error {
		if !strings.Contains(e.daemon.Output(), audited.Name) {
			return errors.New("the would-be refusal is not logged")
		}
		return nil
	})

	for _, isUp := range []bool{true, false} {
		if !isUp {
			e.daemon.Kill()
		}
		for _, n := range []rig.Namespace{warned, audited} {
			var stored corev1.Pod
			n.Must(t, "POST", n.Path("pods?dryRun=All"), podOf(n, e.app.Reference, "pull"), &stored)
			equal(t, fmt.Sprint(stored.Spec.Containers[0].Image, stored.Annotations, stored.Spec.Affinity), fmt.Sprint(e.app.Reference, map[string]string(nil), (*corev1.Affinity)(nil)))
		}
		e.shop.Must(t, "POST", e.shop.Path("apps/v1/deployments?dryRun=All"), deployment(Map{"app": "web"}), nil)
	}
}
