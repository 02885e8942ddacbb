package deploy

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/rig"
)

// endOverlap makes it as if the ten minutes had passed.
func endOverlap(t *testing.T, release *rig.Release, path, annotation string) {
	t.Helper()
	release.Namespace.Must(t, "PATCH", path, Map{"metadata": Map{"annotations": Map{annotation: "2000-01-01T00:00:00Z"}}}, nil)
}

// review posts to one replica as the API server would with this path and these roots, on a new connection.
func review(release *rig.Release, address, path string, roots []byte) error {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(roots)
	config := &tls.Config{RootCAs: pool, ServerName: release.Name + "." + release.Namespace.Name + ".svc"}
	client := http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
	body := Map{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": Map{
		"uid": "1", "operation": "DELETE", "kind": Map{"kind": "Pod"},
	}}
	response, err := client.Post("https://"+address+path, "application/json", strings.NewReader(rig.JSON(body)))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("status %d", response.StatusCode)
	}
	return nil
}

func TestANewCertificateAndTokenLoseNoCall(t *testing.T) {
	home := newNamespace(t)
	values := Map{"admission": Map{"enabled": true}}
	release := home.Install(rig.ServiceChart, values)
	hook := func() (string, []byte) {
		client := mutateClient(t, release)
		return *client.Service.Path, client.CABundle
	}
	oldPath, pasted := hook()
	oldCA := rig.Get[corev1.Secret](home, "secrets/"+release.Name+"-tls").Data["ca.crt"]
	slow := release.Schedule()
	behind := slow.StartDaemon().Address(t, "http")

	for _, secret := range []string{"-tls", "-admission"} {
		home.Must(t, "DELETE", home.Path("secrets/"+release.Name+secret), nil, nil)
	}
	// The second upgrade comes too soon to end the overlap.
	release.Upgrade(values)
	release.Upgrade(values)
	ahead := release.Schedule().StartDaemon().Address(t, "http")
	path, roots := hook()
	for _, replica := range []string{behind, ahead} {
		succeeds(t, review(release, replica, path, roots))
		succeeds(t, review(release, replica, path, []byte(publishedCA(release, home))))
		// A policy engine with the CA from before, or an API server that has not seen the change.
		succeeds(t, review(release, replica, oldPath, pasted))
	}
	failsSaying(t, review(release, ahead, path, oldCA), "unknown authority")

	endOverlap(t, release, mutating+mutatingName(release), "imgmeta/old-token-until")
	endOverlap(t, release, home.Path("configmaps/"+release.GlobalName()+".ca"), "imgmeta/old-ca-until")
	release.Upgrade(values)
	path, roots = hook()
	succeeds(t, review(release, ahead, path, roots))
	equal(t, strings.Contains(string(roots)+publishedCA(release, home), string(oldCA)), false)
	slow.Sync()
	rig.Eventually(t, func() error { return review(release, behind, path, roots) })
	failsSaying(t, review(release, behind, oldPath, roots), "401")
}

func TestAGivenCAAndTokenStayBesideTheirSuccessors(t *testing.T) {
	home := newNamespace(t)
	oldCA, newCA := rig.NewCA(), rig.NewCA()
	oldToken, newToken := strings.Repeat("a", 32), strings.Repeat("b", 32)
	values := func(admission Map) Map {
		admission["enabled"] = true
		return Map{"tls": Map{"secret": "serving"}, "admission": admission}
	}
	release := home.Install(rig.ServiceChart, values(Map{"caBundle": strings.ReplaceAll(oldCA.Cert, "\n", "\r\n"), "token": oldToken}))
	release.Upgrade(values(Map{"caBundle": newCA.Cert, "token": newToken}))
	client := mutateClient(t, release)
	equal(t, string(client.CABundle), newCA.Cert+oldCA.Cert)
	equal(t, *client.Service.Path, "/mutate/"+newToken+"/"+oldToken)

	rendered, err := rig.Helm(t, values(Map{"caBundle": newCA.Cert, "token": newToken, "previousToken": oldToken}), "template", rig.ServiceChart)
	succeeds(t, err)
	equal(t, strings.Contains(rendered, *client.Service.Path), true)
}

func TestARollingRestartLosesNoCall(t *testing.T) {
	registry := rig.StartRegistry(t)
	image := registry.PushApp("team/app:v1", "/app")
	home, shop := newNamespace(t), newTenant(t, registry)
	release := home.Install(rig.ServiceChart, Map{"admission": Map{"enabled": true}, "imgmeta": registry.Values(nil)})
	var endpoint atomic.Value
	start := func() *rig.Process {
		replica := release.Schedule().StartDaemon()
		endpoint.Store(replica.Address(t, "http"))
		return replica
	}
	replica := start()
	release.ForwardEach("https", func() string { return endpoint.Load().(string) })
	label(t, shop, "imgmeta/admit", "enabled")
	// Under failurePolicy Ignore, a lost call shows as a pod that is not pinned.
	create := func() error {
		spec, err := admit(t, podOf(shop, image.Reference, "pull"))
		if err == nil && spec.Containers[0].Image != image.Pinned() {
			return fmt.Errorf("the image is %s", spec.Containers[0].Image)
		}
		return err
	}
	rig.Eventually(t, create)

	ctx, stop := context.WithCancel(t.Context())
	var creators sync.WaitGroup
	var created atomic.Int64
	defer func() {
		stop()
		creators.Wait()
		t.Logf("%d pods", created.Load())
	}()
	for range 8 {
		creators.Go(func() {
			for ; ctx.Err() == nil; created.Add(1) {
				if err := create(); err != nil {
					t.Error(err)
				}
			}
		})
	}
	for range 2 {
		old := replica
		replica = start()
		old.Terminate(t)
	}
}
