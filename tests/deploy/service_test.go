package deploy

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/client/imgmetav1"
	"imgmeta.example/rig"
)

// serviceClient reaches a replica as if through the Service, so that its certificate must hold that name.
func serviceClient(t *testing.T, release *rig.Release, daemon *rig.Process, ca string, options ...imgmeta.Option) *imgmeta.Client {
	t.Helper()
	host := release.Name + "." + release.Namespace.Name + ".svc"
	options = append(options, imgmeta.WithTLS(rig.Write(t.TempDir(), "ca.crt", ca)), imgmeta.WithDialOptions(grpc.WithAuthority(host)))
	return connect(t, daemon.Address(t, "grpc"), options...)
}

func publishedCA(release *rig.Release, in rig.Namespace) string {
	return rig.Get[corev1.ConfigMap](in, "configmaps/"+release.GlobalName()+".ca").Data["ca.crt"]
}

func tokenOf(t *testing.T, n rig.Namespace, account string) imgmeta.Option {
	return imgmeta.WithTokenFile(rig.Write(t.TempDir(), "token", n.Token(account, "imgmeta")))
}

func TestDefaultServiceAnswersOnlyInsideItsPod(t *testing.T) {
	home := newNamespace(t)
	release := home.Install(rig.ServiceChart, nil)
	replica := release.Schedule()
	daemon, ca := replica.StartDaemon(), publishedCA(release, home)
	pod := podOf(home, rig.FreeAddress()+"/app")

	failsWith(t, lookUp(t, serviceClient(t, release, daemon, ca), pod), imgmeta.ErrCallerUnknown)
	failsWith(t, lookUp(t, serviceClient(t, release, daemon, ca, tokenOf(t, home, "default")), pod), imgmeta.ErrNamespaceNotAllowed)

	rig.Eventually(t, func() error {
		table, err := replica.Exec("bindings", "--namespace", home.Name)
		if err == nil && !strings.Contains(table, release.Name) {
			return fmt.Errorf("its own Deployment is not listed:\n%s", table)
		}
		return err
	})
}

func TestListedCallersGetTheirNamespacesAndNoMore(t *testing.T) {
	registry := rig.StartRegistry(t)
	image := registry.PushApp("team/app:v1", "/app").Reference
	home, callers, shop, bank := newNamespace(t), newNamespace(t), newTenant(t, registry), newTenant(t, registry)
	callers.Create("serviceaccounts", "updater", Map{})
	release := home.Install(rig.ServiceChart, Map{"imgmeta": registry.Values(nil), "callers": []Map{
		{"namespace": callers.Name, "serviceAccount": "default", "namespaces": []string{shop.Name}},
		{"namespace": callers.Name, "serviceAccount": "updater", "namespaces": []string{"*"}, "invalidate": true},
	}})
	token := rig.Write(t.TempDir(), "token", callers.Token("default", "imgmeta"))
	client := serviceClient(t, release, release.Schedule().StartDaemon(), publishedCA(release, callers), imgmeta.WithTokenFile(token))
	rotate := func(account, audience string) { rig.Write("/", token, callers.Token(account, audience)) }
	invalidate := func() error {
		identity := &imgmetav1.Identity_Pod{Pod: &imgmetav1.PodIdentity{Namespace: shop.Name, PullSecrets: []string{"pull"}}}
		_, err := client.API().Invalidate(patient(t), &imgmetav1.InvalidateRequest{Image: image, Identity: &imgmetav1.Identity{Source: identity}})
		return err
	}

	succeeds(t, lookUp(t, client, podOf(shop, image, "pull")))
	equal(t, nextEvent(t, watchBindings(t, client, shop)).Event, imgmetav1.WatchBindingsResponse_EVENT_SYNCED)
	_, err := client.API().ListBindings(patient(t), &imgmetav1.ListBindingsRequest{Namespace: shop.Name})
	succeeds(t, err)
	failsWith(t, lookUp(t, client, podOf(bank, image, "pull")), imgmeta.ErrNamespaceNotAllowed)
	failsWith(t, invalidate(), imgmeta.ErrNamespaceNotAllowed)

	rotate("updater", "imgmeta")
	succeeds(t, lookUp(t, client, podOf(bank, image, "pull")))
	succeeds(t, invalidate())

	absent := podOf(bank, image)
	absent.Spec.ServiceAccountName = "absent"
	failsWith(t, lookUp(t, client, absent), imgmeta.ErrCredentialsRejected)
	rig.Write("/", token, "imgmeta-login.that-nobody-made")
	failsWith(t, lookUp(t, client, absent), imgmeta.ErrCallerUnknown)
	usesExactly(t, release, rights(t, release, shop))

	rotate("updater", "another-audience")
	failsWith(t, lookUp(t, client, podOf(shop, image, "pull")), imgmeta.ErrCallerUnknown)

	release.Uninstall()
	equal(t, home.Find(t, release.Name), nil)
}

func TestServiceTakesAGivenCertificateAndClientCertificates(t *testing.T) {
	registry := rig.StartRegistry(t)
	image := registry.PushApp("team/app:v1", "/app").Reference
	home, shop := newNamespace(t), newTenant(t, registry)
	servers, clients := rig.NewCA(), rig.NewCA()
	home.Secret("serving", servers.Issue("imgmeta."+home.Name+".svc").Data())
	home.Secret("clients", Map{"ca.crt": clients.Cert})
	release := home.InstallAs("imgmeta", rig.ServiceChart, Map{
		"imgmeta": registry.Values(nil), "tls": Map{"secret": "serving"}, "auth": Map{"clientCASecret": "clients"},
	})
	shop.Create("rbac.authorization.k8s.io/v1/rolebindings", "scanner", Map{
		"roleRef":  Map{"kind": "ClusterRole", "name": release.GlobalName() + ":caller"},
		"subjects": []Map{{"kind": "User", "name": "scanner"}},
	})
	daemon := release.Schedule().StartDaemon()

	as := func(user string) error {
		dir, pair := t.TempDir(), clients.Issue(user)
		option := imgmeta.WithClientCertificate(rig.Write(dir, "tls.crt", pair.Cert), rig.Write(dir, "tls.key", pair.Key))
		return lookUp(t, serviceClient(t, release, daemon, servers.Cert, option), podOf(shop, image, "pull"))
	}
	succeeds(t, as("scanner"))
	failsWith(t, as("stranger"), imgmeta.ErrNamespaceNotAllowed)
}
