package deploy

import (
	"testing"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/client/imgmetav1"
	"imgmeta.example/rig"
)

func TestClientSelectsATag(t *testing.T) {
	registry := rig.StartRegistry(t)
	tenant := newTenant(t, registry)
	release, _ := installSidecar(newNamespace(t), registry.Values(Map{"namespaces": []string{tenant.Name}}))
	sidecar := release.Schedule()
	sidecar.StartDaemon()
	client := sidecarClient(t, sidecar)

	running, newer := registry.PushApp("team/db:16.9"), registry.PushApp("team/db:16.10")
	registry.PushApp("team/db:16.11")
	policy := imgmeta.LevelPolicy(imgmetav1.TagPolicy_LEVEL_MINOR)
	policy.Exclude = []string{`\.11$`}
	pod := &imgmetav1.PodIdentity{Namespace: tenant.Name, PullSecrets: []string{"pull"}}
	choice, err := client.SelectTag(patient(t), &imgmetav1.SelectTagRequest{
		Image:    running.Reference,
		Identity: &imgmetav1.Identity{Source: &imgmetav1.Identity_Pod{Pod: pod}},
		Policy:   policy,
	})
	succeeds(t, err)
	equal(t, choice.Newer, true)
	equal(t, imgmeta.Retag(running.Reference, choice.Tag, choice.Digest), newer.Reference)
	equal(t, choice.PassedOver[0].Reason, imgmeta.PassedOverExcluded)
}
