package deploy

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/rig"
)

// installReachable installs the service with a certificate that holds loopback too, and returns that certificate's CA.
func installReachable(home rig.Namespace, values Map) (*rig.Release, *rig.Certificate) {
	ca := rig.NewCA()
	home.Secret("serving", ca.Issue("imgmeta").Data())
	values["tls"] = Map{"secret": "serving"}
	if admission, ok := values["admission"].(Map); ok {
		admission["caBundle"] = ca.Cert
	}
	return home.Install(rig.ServiceChart, values), ca
}

func TestOneValueInstallsAWebhookThatPins(t *testing.T) {
	registry := rig.StartRegistry(t)
	image := registry.PushApp("team/app:v1", "/app")
	home, shop, bystander := newTenant(t, registry), newTenant(t, registry), newTenant(t, registry)
	values := Map{"admission": Map{"enabled": true}, "imgmeta": registry.Values(nil)}
	release := home.Install(rig.ServiceChart, values)
	survivesANode(t, release)
	generated := mutateClient(t, release)
	release.Upgrade(values)
	equal(t, mutateClient(t, release), generated)

	daemon := release.Schedule().StartDaemon()
	release.Forward("https", daemon.Address(t, "http"))
	label(t, home, "imgmeta/admit", "enabled")
	label(t, shop, "imgmeta/admit", "enabled")
	imageOf := func(n rig.Namespace) string {
		return admitted(t, podOf(n, image.Reference, "pull")).Containers[0].Image
	}
	rig.Eventually(t, func() error {
		if got := imageOf(shop); got != image.Pinned() {
			return fmt.Errorf("the image is %s", got)
		}
		return nil
	})
	equal(t, imageOf(bystander), image.Reference)
	equal(t, imageOf(home), image.Reference)

	running := podOf(shop, image.Reference, "pull")
	shop.Must(t, "POST", shop.Path("pods"), running, nil)
	equal(t, rig.Must(setImage(shop, running.Name, image.Reference)), image.Pinned())
	next := registry.PushApp("team/app:v2", "/next")
	equal(t, rig.Must(setImage(shop, running.Name, next.Reference)), next.Pinned())

	var debugged corev1.Pod
	shop.Must(t, "PATCH", shop.Path("pods/"+running.Name+"/ephemeralcontainers"),
		Map{"spec": Map{"ephemeralContainers": []corev1.Container{renamed(running.Spec.Containers[0], "debug")}}}, &debugged)
	equal(t, debugged.Spec.EphemeralContainers[0].Image, image.Pinned())

	// No failed call may show a tenant the token.
	daemon.Kill()
	equal(t, imageOf(shop), image.Reference)
}

func TestAdmissionValuesChooseWhatIsRefused(t *testing.T) {
	registry := rig.StartRegistry(t)
	image := registry.PushApp("team/app:v1", "/app").Reference
	home, shop := newNamespace(t), newTenant(t, registry)
	release := home.Install(rig.ServiceChart, Map{"imgmeta": registry.Values(nil), "admission": Map{
		"enabled": true, "admit": []string{"platforms", "pullable"}, "onOutage": "deny",
		"token": strings.Repeat("t0", 16), "namespaceSelector": Map{"matchLabels": Map{"team": shop.Name}},
	}})
	release.Forward("https", release.Schedule().StartDaemon().Address(t, "http"))
	optIn(t, release, shop)
	rig.Eventually(t, func() error {
		_, err := admit(t, podOf(shop, image))
		if err == nil {
			return errors.New("a pod with no pull secret is admitted")
		}
		failsSaying(t, err, "denied the request", "CREDENTIALS_REJECTED")
		return nil
	})

	spec := admitted(t, podOf(shop, image, "pull"))
	equal(t, spec.Containers[0].Image, image)
	if affinity := rig.JSON(spec.Affinity); !strings.Contains(affinity, "amd64") || strings.Contains(affinity, "arm64") {
		t.Errorf("the affinity is %s", affinity)
	}
	registry.Kill()
	_, err := admit(t, podOf(shop, registry.Host+"/team/unknown:v1", "pull"))
	failsSaying(t, err, "denied the request", "REGISTRY_UNAVAILABLE")
}

func TestHTTPValuesAdmitEachKindOfCaller(t *testing.T) {
	registry := rig.StartRegistry(t)
	image := registry.PushApp("team/app:v1", "/app")
	home, shop, bank := newNamespace(t), newTenant(t, registry), newTenant(t, registry)
	gatekeeper, clients := rig.NewCA(), rig.NewCA()
	const pushToken = "a-token-for-push-events"
	home.Secret("gatekeeper", Map{"ca.crt": gatekeeper.Cert})
	home.Secret("clients", Map{"ca.crt": clients.Cert})
	home.Secret("push", Map{"token": pushToken})
	release, ca := installReachable(home, Map{
		"imgmeta":    registry.Values(nil),
		"auth":       Map{"extraAudiences": []string{"kyverno-svc.kyverno.io"}, "clientCASecret": "clients"},
		"callers":    []Map{{"namespace": home.Name, "serviceAccount": "default", "namespaces": []string{shop.Name}}},
		"admission":  Map{"enabled": true, "user": "api-server", "failurePolicy": "Fail"},
		"gatekeeper": Map{"caSecret": "gatekeeper", "namespaces": []string{shop.Name}},
		"push":       Map{"tokenSecret": "push"},
	})
	address := release.Schedule().StartDaemon().Address(t, "http")
	post := func(path, token string, certificate *rig.Certificate, body Map) string {
		client := ca.Client()
		if certificate != nil {
			pair := rig.Must(tls.X509KeyPair([]byte(certificate.Cert), []byte(certificate.Key)))
			client.Transport.(*http.Transport).TLSClientConfig.Certificates = []tls.Certificate{pair}
		}
		request := rig.Must(http.NewRequest("POST", "https://"+address+path, strings.NewReader(rig.JSON(body))))
		request.Header.Set("Content-Type", "application/json")
		if token != "" {
			request.Header.Set("Authorization", "Bearer "+token)
		}
		response := rig.Must(client.Do(request))
		defer response.Body.Close()
		return fmt.Sprint(response.StatusCode, " ", string(rig.Must(io.ReadAll(response.Body))))
	}
	says := func(answer, want string) {
		t.Helper()
		if !strings.Contains(answer, want) {
			t.Errorf("got %s, want %s", answer, want)
		}
	}

	for n, want := range map[string]string{shop.Name: image.Digest, bank.Name: "NAMESPACE_NOT_ALLOWED"} {
		identity := Map{"namespace": n, "pullSecrets": []string{"pull"}}
		says(post("/imgmeta.v1.ImageMetadataService/ResolveDigest", home.Token("default", "kyverno-svc.kyverno.io"), nil,
			Map{"image": image.Reference, "identity": Map{"pod": identity}}), want)
		identity["image"] = image.Reference
		says(post("/gatekeeper", "", gatekeeper.Issue("gatekeeper"), Map{
			"apiVersion": "externaldata.gatekeeper.sh/v1beta1", "kind": "ProviderRequest", "request": Map{"keys": []string{rig.JSON(identity)}},
		}), want)
	}

	event := Map{"events": []Map{}}
	says(post("/push/distribution", pushToken, nil, event)[:2], "20")
	says(post("/push/distribution", pushToken+"x", nil, event)[:3], "401")

	path := *mutateClient(t, release).Service.Path
	equal(t, path, "/mutate")
	review := Map{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": Map{
		"uid": "1", "operation": "CREATE", "namespace": bank.Name, "object": podOf(bank, image.Reference, "pull"),
		"kind": Map{"version": "v1", "kind": "Pod"}, "resource": Map{"version": "v1", "resource": "pods"},
	}}
	says(post(path, "", clients.Issue("api-server"), review), `"patch"`)
	says(post(path, "", nil, review)[:3], "401")
}
