package deploy

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/client/imgmetav1"
	"imgmeta.example/rig"
)

// Complete: the API server's audit log shows no refusal. Minimal: it shows every granted right in use.
func TestSidecarRBACIsCompleteAndMinimal(t *testing.T) {
	registry := rig.StartRegistry(t)
	image := registry.PushApp("team/app:v1", "/app")
	for _, c := range []struct {
		access                   string
		watchSecrets, namespaced bool
	}{
		{"none", false, false},
		{"read", false, false}, {"read", false, true}, {"read", true, true},
		{"watch", false, false}, {"watch", false, true}, {"watch", true, false},
	} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			home, tenant, outsider := newNamespace(t), newTenant(t, registry), newTenant(t, registry)
			tenant.Must(t, "PATCH", tenant.Path("serviceaccounts/default"), Map{"imagePullSecrets": []Map{{"name": "pull"}}}, nil)
			values := registry.Values(Map{"access": c.access, "watchSecrets": c.watchSecrets})
			if c.namespaced {
				values["namespaces"] = []string{tenant.Name}
			}
			release, _ := installSidecar(home, values)
			pod := release.Schedule()
			pod.StartDaemon()
			client := sidecarClient(t, pod)

			if c.access == "none" {
				failsWith(t, lookUp(t, client, podOf(tenant, image.Reference, "pull")), imgmeta.ErrNoCluster)
				// Tenants choose its images all the same.
				equal(t, slices.Contains(pod.Container("imgmeta").Args, "--guard-addresses"), true)
				equal(t, rights(t, release, tenant), nil)
				equal(t, len(home.Requests(release.Name)), 0)
				return
			}
			// The Secret comes by way of the ServiceAccount, so that both are read.
			rig.Eventually(t, func() error { return lookUp(t, client, podOf(tenant, image.Reference)) })
			// What a watch has not seen is asked for by name, as it may be brand new.
			late := podOf(tenant, image.Reference, "absent")
			failsWith(t, lookUp(t, client, late), imgmeta.ErrCredentialsRejected)
			late.Spec.ImagePullSecrets, late.Spec.ServiceAccountName = nil, "absent"
			failsWith(t, lookUp(t, client, late), imgmeta.ErrCredentialsRejected)
			if c.access == "watch" {
				tenant.Must(t, "POST", tenant.Path("pods"), podOf(tenant, image.Reference), nil)
				rig.Eventually(t, func() error {
					list, err := client.API().ListBindings(t.Context(), &imgmetav1.ListBindingsRequest{Namespace: tenant.Name})
					if len(list.GetBindings()) != 1 || list.Bindings[0].Digest != image.Digest {
						return fmt.Errorf("bindings: %v, %v", list, err)
					}
					return nil
				})
			}
			usesExactly(t, release, rights(t, release, tenant))

			if c.namespaced {
				failsWith(t, lookUp(t, client, podOf(outsider, image.Reference, "pull")), imgmeta.ErrNamespaceNotAllowed)
				clusterWide := []string{"list nodes", "list runtimeclasses", "watch nodes", "watch runtimeclasses"}
				equal(t, rights(t, release, outsider), clusterWide)
				equal(t, rights(t, release, home), clusterWide)
			}
		})
	}
}

// rights lists each "VERB RESOURCE" that the release may do in a namespace and any ServiceAccount may not.
func rights(t *testing.T, release *rig.Release, in rig.Namespace) (granted []string) {
	t.Helper()
	of := func(account string) map[string]bool {
		review := authorizationv1.SelfSubjectRulesReview{Spec: authorizationv1.SelfSubjectRulesReviewSpec{Namespace: in.Name}}
		succeeds(t, in.DoAs(release.Namespace.User(account), "POST", "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", review, &review))
		set := map[string]bool{}
		for _, rule := range review.Status.ResourceRules {
			for _, verb := range rule.Verbs {
				for _, resource := range rule.Resources {
					set[verb+" "+resource] = true
				}
			}
		}
		return set
	}
	everyones := of("default")
	for _, right := range slices.Sorted(maps.Keys(of(release.Name))) {
		if !everyones[right] {
			granted = append(granted, right)
		}
	}
	return granted
}

func usesExactly(t *testing.T, release *rig.Release, granted []string) {
	t.Helper()
	rig.Eventually(t, func() error {
		requests := release.Namespace.Requests(release.Name)
		for request, allowed := range requests {
			if !allowed {
				t.Fatalf("the daemon was refused: %s", request)
			}
		}
		if unused := slices.DeleteFunc(slices.Clone(granted), func(right string) bool { return requests[right] }); len(unused) > 0 {
			return fmt.Errorf("granted but never used: %s", strings.Join(unused, ", "))
		}
		return nil
	})
}
