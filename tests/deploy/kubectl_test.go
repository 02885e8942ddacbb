package deploy

import (
	"fmt"
	"strings"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/rig"
)

// tests/node has the plugin itself, which needs a kubelet.
func TestThePluginsUsersGetWhatItNeedsAndNoSecret(t *testing.T) {
	home, shop, bank := newNamespace(t), newNamespace(t), newNamespace(t)
	group := rig.Unique("developers")
	users := Map{"users": []Map{{"group": group, "namespaces": []string{shop.Name}}}}
	release := home.Install(rig.ServiceChart, Map{"kubectlPlugin": users})

	var announced corev1.ConfigMap
	home.Must(t, "GET", "/api/v1/namespaces/kube-public/configmaps/"+release.GlobalName(), nil, &announced)
	equal(t, announced.Data["ca.crt"], publishedCA(release, home))
	equal(t, announced.Data["serverName"], release.Name+"."+home.Name+".svc")

	type right = authorizationv1.ResourceAttributes
	for _, c := range []struct {
		right   right
		allowed bool
	}{
		{right{Namespace: "kube-public", Verb: "list", Resource: "configmaps"}, true},
		{right{Namespace: home.Name, Verb: "list", Resource: "pods"}, true},
		{right{Namespace: home.Name, Verb: "get", Resource: "pods", Subresource: "portforward"}, true},
		{right{Verb: "create", Group: "certificates.k8s.io", Resource: "certificatesigningrequests"}, true},
		{right{Namespace: shop.Name, Verb: "list", Group: "imgmeta", Resource: "bindings"}, true},
		{right{Namespace: bank.Name, Verb: "list", Group: "imgmeta", Resource: "bindings"}, false},
		{right{Namespace: shop.Name, Verb: "get", Resource: "secrets"}, false},
		{right{Namespace: home.Name, Verb: "create", Resource: "pods", Subresource: "exec"}, false},
	} {
		rig.Eventually(t, func() error {
			review := authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{Groups: []string{group}, ResourceAttributes: &c.right}}
			home.Must(t, "POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review, &review)
			if review.Status.Allowed != c.allowed {
				return fmt.Errorf("%+v: allowed is %t", c.right, review.Status.Allowed)
			}
			return nil
		})
	}

	_, err := rig.Helm(t, Map{"kubectlPlugin": users, "hostNetwork": true}, "template", "imgmeta", rig.ServiceChart, "--namespace=own")
	equal(t, err != nil && strings.Contains(err.Error(), "hostNetwork"), true)
	off, err := rig.Helm(t, Map{"kubectlPlugin": Map{"enabled": false}}, "template", "imgmeta", rig.ServiceChart)
	succeeds(t, err)
	equal(t, strings.Contains(off, "kube-public") || strings.Contains(off, "certificatesigningrequests"), false)
}
