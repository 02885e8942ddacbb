package deploy

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"imgmeta.example/rig"
)

func TestReplicasFindAndMayReachEachOther(t *testing.T) {
	n := newNamespace(t)
	release := n.Install(rig.ServiceChart, nil)
	name, pod := release.Name+"-replicas", release.Admit()
	container := pod.Spec.Containers[0]
	service := rig.Get[corev1.Service](n, "services/"+name).Spec
	equal(t, service.ClusterIP, corev1.ClusterIPNone)
	equal(t, service.PublishNotReadyAddresses, true)
	equal(t, service.Selector, pod.Labels)
	flag := fmt.Sprintf("--replicas=%s.%s.svc:%d", name, n.Name, container.Ports[0].ContainerPort)
	equal(t, slices.Contains(container.Args, flag), true)

	policy := func() networkingv1.NetworkPolicySpec {
		return rig.Get[networkingv1.NetworkPolicy](n, "networking.k8s.io/v1/networkpolicies/"+name).Spec
	}
	equal(t, policy().PolicyTypes, []networkingv1.PolicyType{networkingv1.PolicyTypeIngress})
	release.Upgrade(Map{"networkPolicy": Map{"grpcFrom": []Map{}, "egress": []Map{{"ports": []Map{{"port": 443}}}}}})
	narrowed := policy()
	equal(t, narrowed.Ingress[0].From[0].PodSelector.MatchLabels, pod.Labels)
	equal(t, narrowed.Ingress[0].Ports[0].Port.StrVal, container.Ports[0].Name)
	equal(t, narrowed.Egress[0].To[0].PodSelector.MatchLabels, pod.Labels)
	equal(t, narrowed.Egress[0].Ports[0].Port.IntVal, container.Ports[0].ContainerPort)
}

func TestAnInvalidationReachesBothReplicas(t *testing.T) {
	registry := rig.StartRegistry(t)
	old := registry.PushApp("team/app:v1", "/old")
	shop := newTenant(t, registry)
	release := newNamespace(t).Install(rig.ServiceChart, Map{"imgmeta": registry.Values(nil)})

	// No DNS takes part, so the replicas are given the addresses that their Service would have.
	addresses := []string{rig.FreeAddress(), rig.FreeAddress()}
	var replicas []*rig.Pod
	for _, address := range addresses {
		replica := release.Schedule()
		container := &replica.Spec.Containers[0]
		container.Args = append(container.Args, "--listen", address, "--replicas", strings.Join(addresses, ","))
		replica.StartDaemon()
		replicas = append(replicas, replica)
	}
	run := func(replica *rig.Pod, command string) string {
		output, err := replica.Exec(command, "--namespace="+shop.Name, "--pull-secret=pull", old.Reference)
		succeeds(t, err)
		return output
	}
	allGive := func(digest string) {
		t.Helper()
		for _, replica := range replicas {
			if output := run(replica, "digest"); !strings.Contains(output, digest) {
				t.Errorf("got %s, want %s", output, digest)
			}
		}
	}

	allGive(old.Digest)
	moved := registry.PushApp("team/app:v1", "/new")
	allGive(old.Digest)
	run(replicas[0], "invalidate")
	allGive(moved.Digest)
}
