//go:build release

package compat

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"

	"imgmeta.example/rig"
)

// each spells rules out, so that it does not matter how they are grouped.
func each(rules []rbacv1.PolicyRule) map[string]bool {
	all := map[string]bool{}
	for _, rule := range rules {
		for _, resource := range rule.Resources {
			for _, verb := range rule.Verbs {
				all[fmt.Sprint(verb, " ", rule.APIGroups, resource, rule.ResourceNames)] = true
			}
		}
	}
	return all
}

// IMGMETA_PREVIOUS is a folder with the last release's binary and its helm folder. IMGMETA_CHART may
// name a packaged chart to upgrade to. scripts/release-check sets both.
func TestAnUpgradeKeepsFlagsValuesRightsAndValkeyEntries(t *testing.T) {
	previous := os.Getenv("IMGMETA_PREVIOUS")
	if previous == "" {
		t.Fatal("IMGMETA_PREVIOUS is not set; run scripts/release-check upgrade")
	}
	cluster, registry := rig.SharedCluster(t), rig.StartRegistry(t)
	home, shop, rival := cluster.Namespace(t, "home"), cluster.Namespace(t, "shop"), cluster.Namespace(t, "rival")
	registry.PullSecret(shop)
	image := registry.PushApp("team/app:v1", "/app")
	home.Secret("valkey", Map{"password": "open sesame"})
	values := Map{"imgmeta": registry.Values(Map{
		"valkey":    Map{"url": "redis://" + rig.StartValkey(t, "open sesame"), "passwordSecret": "valkey"},
		"extraArgs": []string{"--valkey-timeout=2s"},
	})}
	release := home.Install(previous+"/helm/imgmeta", values)
	rights := func() (rules []rbacv1.PolicyRule) {
		var bindings rbacv1.ClusterRoleBindingList
		cluster.Must(t, "GET", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", nil, &bindings)
		for _, binding := range bindings.Items {
			if len(binding.Subjects) > 0 && binding.Subjects[0].Name == release.Name {
				var role rbacv1.ClusterRole
				cluster.Must(t, "GET", "/apis/rbac.authorization.k8s.io/v1/clusterroles/"+binding.RoleRef.Name, nil, &role)
				rules = append(rules, role.Rules...)
			}
		}
		return rules
	}
	read := func(pod *rig.Pod, tenant rig.Namespace) error {
		output, err := pod.Exec("get", "--namespace="+tenant.Name, "--pull-secret=pull", image.Reference)
		if err == nil && !regexp.MustCompile(`(?s)`+image.Digest+`.*/app`).MatchString(output) {
			return fmt.Errorf("wrong answer: %s", output)
		}
		return err
	}

	oldPod, oldRights := release.Schedule(), rights()
	old := oldPod.Start("imgmeta", previous+"/imgmeta")
	old.Await(t, func() error { return read(oldPod, shop) })
	old.Await(t, func() error {
		if !regexp.MustCompile(`result="stored"\} [1-9]`).MatchString(old.Metrics(t)) {
			return errors.New("nothing is stored")
		}
		return nil
	})
	old.Terminate(t)
	// From here on, only what the last release stored can give an answer.
	registry.Kill()
	answersFromValkey := func(t *testing.T, pod *rig.Pod) {
		defer pod.StartDaemon().Terminate(t)
		rig.Eventually(t, func() error { return read(pod, shop) })
		breaks(t, read(pod, rival), "exit status 5")
	}

	t.Run("the new binary under the old chart", func(t *testing.T) { answersFromValkey(t, oldPod) })

	release.UpgradeTo(cmp.Or(os.Getenv("IMGMETA_CHART"), rig.ServiceChart), values)
	t.Run("the new chart with the old values", func(t *testing.T) { answersFromValkey(t, release.Schedule()) })
	// The changelog names each right that is added.
	added := []rbacv1.PolicyRule{
		{APIGroups: []string{""}, Resources: []string{"nodes"}, Verbs: []string{"list", "watch"}},
		{APIGroups: []string{"node.k8s.io"}, Resources: []string{"runtimeclasses"}, Verbs: []string{"list", "watch"}},
		{APIGroups: []string{"certificates.k8s.io"}, Resources: []string{"certificatesigningrequests"}, Verbs: []string{"get"}},
	}
	if got, want := each(rights()), each(append(oldRights, added...)); !maps.Equal(got, want) {
		t.Errorf("the daemon's rights should be\n%v\nand are\n%v", want, got)
	}
}
