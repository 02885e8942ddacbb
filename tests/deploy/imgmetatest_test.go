package deploy

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/client/imgmetatest"
	"imgmeta.example/client/imgmetav1"
	"imgmeta.example/rig"
)

// Callers' tests are worth something only while the in-memory server answers as the daemon does.
func TestImgmetatestAnswersAsTheDaemonDoes(t *testing.T) {
	registry, server := rig.StartRegistry(t), imgmetatest.NewServer(t)
	tenant := newTenant(t, registry)
	release, _ := installSidecar(newNamespace(t), registry.Values(Map{"namespaces": []string{tenant.Name}}))
	sidecar := release.Schedule()
	sidecar.StartDaemon()
	daemon := sidecarClient(t, sidecar)

	push := func(name string, configs ...*imgmetav1.ImageConfig) string {
		real := map[string]Map{}
		for _, config := range configs {
			real[config.Platform] = Map{"Entrypoint": config.Entrypoint, "Cmd": config.Cmd, "User": config.User}
		}
		reference := registry.Push(name, real).Reference
		server.Push(reference, imgmetatest.Image{Configs: configs, PullSecret: tenant.Name + "/pull"})
		return reference
	}
	on := func(architecture, entrypoint, user string) *imgmetav1.ImageConfig {
		return &imgmetav1.ImageConfig{Platform: "linux/" + architecture, Entrypoint: []string{entrypoint}, Cmd: []string{"$HOME"}, User: user}
	}
	amd := on("amd64", "/app", "1")
	same, arm := push("team/same:v1", amd, on("arm64", "/app", "1")), push("team/arm:v1", on("arm64", "/app", "1"))
	commands, users := push("team/commands:v1", amd, on("arm64", "/arm", "1")), push("team/users:v1", amd, on("arm64", "/app", "0"))
	onlyAMD := push("team/amd:v1", amd)

	for name, c := range map[string]struct {
		containers []corev1.Container
		change     func(*corev1.PodSpec)
		options    []imgmeta.PodOption
	}{
		"commands": {containers: []corev1.Container{{Image: same}, {Image: same, Args: []string{"a"}}, {Image: same, Command: []string{"sh"}}}},
		"policies": {containers: []corev1.Container{{Image: same, ImagePullPolicy: "Never"}, {Image: same, ImagePullPolicy: "Always"}}},
		"differ":   {containers: []corev1.Container{{Image: commands}, {Image: users}}, options: []imgmeta.PodOption{imgmeta.AllPlatforms()}},
		"disjoint": {containers: []corev1.Container{{Image: arm}, {Image: onlyAMD}}},
		"absent":   {containers: []corev1.Container{{Image: registry.Host + "/team/same:absent"}}},
		"digests":  {containers: []corev1.Container{{Image: commands}}, options: []imgmeta.PodOption{imgmeta.DigestsOnly(), imgmeta.MaxAge(0)}},
		"skipped":  {containers: []corev1.Container{{Image: "absent", Command: []string{"sh"}}, {Image: same}}, options: []imgmeta.PodOption{imgmeta.SkipWithCommand()}},
		"refused":  {containers: []corev1.Container{{Image: same}}, change: func(spec *corev1.PodSpec) { spec.ImagePullSecrets = nil }},
		"selected": {containers: []corev1.Container{{Image: commands}, {Image: onlyAMD}}, change: func(spec *corev1.PodSpec) {
			spec.NodeSelector = map[string]string{corev1.LabelArchStable: "arm64"}
		}},
		"volume": {containers: []corev1.Container{{Image: same}}, change: func(spec *corev1.PodSpec) {
			spec.Volumes = []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{Image: &corev1.ImageVolumeSource{Reference: same}}}}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			pod := podOf(tenant, same, "pull")
			if pod.Spec.Containers = c.containers; c.change != nil {
				c.change(&pod.Spec)
			}
			answer := func(client imgmeta.Interface) []string {
				inspected, err := client.InspectPod(patient(t), pod, c.options...)
				succeeds(t, err)
				return outline(inspected)
			}
			equal(t, answer(server.Client()), answer(daemon))
		})
	}
}

// outline leaves out digests and messages, which are each server's own.
func outline(pod *imgmeta.Pod) []string {
	lines := []string{fmt.Sprint(pod.Platforms, pod.NoCommonPlatform)}
	for _, c := range pod.Containers {
		if failure := (*imgmeta.Error)(nil); errors.As(c.Err, &failure) {
			lines = append(lines, fmt.Sprint(failure.Reason, " ", status.Code(failure)))
			continue
		}
		var caveats []string
		for _, caveat := range c.Caveats {
			caveats = append(caveats, caveat.Reason)
		}
		slices.Sort(caveats)
		lines = append(lines, fmt.Sprintln(c.Image, c.Skipped, c.Digest != "", c.Config.GetPlatform(), c.Command, len(c.AllConfigs), caveats, c.Certain() == nil))
		if c.UID != nil {
			lines = append(lines, fmt.Sprint("uid ", *c.UID))
		}
	}
	for _, volume := range pod.Volumes {
		lines = append(lines, fmt.Sprintln(volume.Name, volume.Digest != "", volume.Err))
	}
	return lines
}
