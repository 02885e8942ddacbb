package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"imgmeta.example/client/imgmeta"
)

const (
	// The name of the init container and of the volume that it fills.
	wrapperName = "example-wrapper"
	wrapperDir  = "/example-wrapper"
	wrapperPath = wrapperDir + "/run"
	// The USER of the wrapper's image.
	wrapperUser int64 = 65532
)

type injector struct {
	images       imgmeta.Interface
	wrapperImage string
}

// mutate wraps each container that asks for a secret. It sees a pod again when a later webhook has
// changed it, so each step looks at what is already there.
func (in *injector) mutate(ctx context.Context, pod, _ *corev1.Pod) (admission, error) {
	if !slices.ContainsFunc(containersOf(pod), wantsSecrets) {
		return admission{}, nil
	}
	if os := pod.Spec.OS; os != nil && os.Name == corev1.Windows || pod.Spec.NodeSelector[corev1.LabelOSStable] == "windows" {
		return admission{}, errWindows
	}
	resolved, err := in.readCommands(ctx, pod, slices.DeleteFunc(containersOf(pod), func(c corev1.Container) bool {
		return !needsWrapping(c) || len(c.Command) > 0
	}))
	if err != nil {
		return admission{}, err
	}

	var patch jsonPatch
	for list, containers := range map[string][]corev1.Container{"initContainers": pod.Spec.InitContainers, "containers": pod.Spec.Containers} {
		for i, container := range containers {
			if needsWrapping(container) {
				patch.wrap(fmt.Sprintf("/spec/%s/%d", list, i), container, resolved[container.Name])
			}
		}
	}
	// Last, because it shifts the indexes above.
	in.install(&patch, &pod.Spec)
	return admission{patch: patch}, nil
}

func containersOf(pod *corev1.Pod) []corev1.Container {
	return slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
}

// Wrapping only these leaves another injector's containers alone. Two that wrapped each other's
// installers would each wait for the other.
func wantsSecrets(container corev1.Container) bool {
	return container.Name != wrapperName &&
		slices.ContainsFunc(container.Env, func(v corev1.EnvVar) bool { return strings.HasPrefix(v.Value, secretPrefix) })
}

// Another injector may have put its own program first, and moved ours into the args.
func wrapped(container corev1.Container) bool {
	return slices.Contains(container.Command, wrapperPath) || slices.Contains(container.Args, wrapperPath)
}

func needsWrapping(container corev1.Container) bool {
	return wantsSecrets(container) && !wrapped(container)
}

func (p *jsonPatch) wrap(path string, container corev1.Container, resolved imgmeta.Container) {
	command := slices.Concat(container.Command, container.Args)
	if len(container.Command) == 0 {
		command = resolved.Command
		read := reading{Image: pinned(resolved), Args: container.Args, Command: command}
		p.add(path+"/image", read.Image)
		p.insert(path+"/env", len(container.Env), 0, read.variable())
	}
	p.add(path+"/command", []string{wrapperPath, "exec"})
	p.add(path+"/args", command)
	// Some injectors give their sidecar a copy of the application's mounts.
	if !slices.ContainsFunc(container.VolumeMounts, func(m corev1.VolumeMount) bool { return m.MountPath == wrapperDir }) {
		p.insert(path+"/volumeMounts", len(container.VolumeMounts), 0, corev1.VolumeMount{Name: wrapperName, MountPath: wrapperDir, ReadOnly: true})
	}
}

// install has the wrapper copied into the pod just before it is first needed. Any earlier, and the
// installer could precede that of another injector which wraps it.
func (in *injector) install(patch *jsonPatch, spec *corev1.PodSpec) {
	const list = "/spec/initContainers"
	needed := slices.IndexFunc(spec.InitContainers, wantsSecrets)
	if needed < 0 {
		needed = len(spec.InitContainers)
	}
	switch installed := slices.IndexFunc(spec.InitContainers, func(c corev1.Container) bool { return c.Name == wrapperName }); {
	case installed < 0:
		volume := corev1.Volume{Name: wrapperName, VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}
		patch.insert("/spec/volumes", len(spec.Volumes), 0, volume)
		patch.insert(list, len(spec.InitContainers), needed, in.installer(spec))
	case installed > needed:
		patch.move(fmt.Sprint(list, "/", installed), fmt.Sprint(list, "/", needed))
	}
}

// installer fits the restricted Pod Security profile and any ResourceQuota that demands limits.
func (in *injector) installer(spec *corev1.PodSpec) corev1.Container {
	size := corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("50m"), corev1.ResourceMemory: resource.MustParse("64Mi")}
	security := &corev1.SecurityContext{
		RunAsNonRoot:             new(true),
		AllowPrivilegeEscalation: new(false),
		ReadOnlyRootFilesystem:   new(true),
		Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
		SeccompProfile:           &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
	}
	if pod := spec.SecurityContext; pod != nil && pod.RunAsUser != nil && *pod.RunAsUser == 0 {
		security.RunAsUser = new(wrapperUser)
	}
	return corev1.Container{
		Name:            wrapperName,
		Image:           in.wrapperImage,
		Args:            []string{"install", wrapperPath},
		VolumeMounts:    []corev1.VolumeMount{{Name: wrapperName, MountPath: wrapperDir}},
		Resources:       corev1.ResourceRequirements{Requests: size, Limits: size},
		SecurityContext: security,
	}
}
