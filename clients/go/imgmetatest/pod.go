package imgmetatest

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/client/imgmeta"
	pb "imgmeta.example/client/imgmetav1"
)

// podSpec is what is read of a pod. Affinity and the ServiceAccount's Secrets are not.
type podSpec struct {
	InitContainers, Containers, EphemeralContainers []corev1.Container

	ImagePullSecrets []corev1.LocalObjectReference
	NodeSelector     map[string]string
	OS               corev1.PodOS
	SecurityContext  corev1.PodSecurityContext
	Volumes          []struct {
		Name  string
		Image *struct{ Reference string }
	}
	// Those of workloads.
	Template, JobTemplate *struct{ Spec podSpec }
}

// platforms are those that the pod may land on, in a cluster with the daemon's default ones.
func (p podSpec) platforms() []string {
	os := cmp.Or(p.NodeSelector[corev1.LabelOSStable], string(p.OS.Name), "linux")
	if architecture := p.NodeSelector[corev1.LabelArchStable]; architecture != "" {
		return []string{os + "/" + architecture}
	}
	return []string{os + "/amd64", os + "/arm64"}
}

func (s service) ResolvePod(_ context.Context, request *pb.ResolvePodRequest) (*pb.ResolvePodResponse, error) {
	var object struct {
		Metadata struct{ Namespace string }
		Spec     podSpec
	}
	if err := json.Unmarshal(request.PodJson, &object); err != nil {
		return nil, asStatus(because(imgmeta.ErrInvalidRequest, "pod_json is unreadable: %v", err))
	}
	spec := object.Spec
	for spec.Template != nil || spec.JobTemplate != nil {
		spec = cmp.Or(spec.Template, spec.JobTemplate).Spec
	}
	identity := &pb.PodIdentity{Namespace: cmp.Or(request.Namespace, object.Metadata.Namespace)}
	for _, secret := range spec.ImagePullSecrets {
		identity.PullSecrets = append(identity.PullSecrets, secret.Name)
	}
	containers := slices.Concat(spec.InitContainers, spec.Containers, spec.EphemeralContainers)
	if identity.Namespace == "" || len(containers) == 0 {
		return nil, asStatus(because(imgmeta.ErrInvalidRequest, "a pod needs a namespace and a container"))
	}

	reply, common := &pb.ResolvePodResponse{}, spec.platforms()
	for _, container := range containers {
		resolved, configs := s.container(request, identity, &spec, container)
		reply.Containers = append(reply.Containers, resolved)
		if configs != nil || resolved.Failure.GetReason() == string(imgmeta.ErrPlatformNotFound) {
			common = slices.DeleteFunc(common, func(platform string) bool { return configs.on(split(platform)) == nil })
		}
	}
	if !request.DigestsOnly {
		reply.Platforms, reply.NoCommonPlatform = common, len(common) == 0
	}
	for _, volume := range spec.Volumes {
		if volume.Image != nil {
			resolved, _ := s.pin(identity, volume.Name, volume.Image.Reference)
			reply.Volumes = append(reply.Volumes, resolved)
		}
	}
	return reply, nil
}

func (s service) pin(identity *pb.PodIdentity, name, reference string) (*pb.ResolvedContainer, stored) {
	image, failure := s.server.find(reference, identity)
	resolved := &pb.ResolvedContainer{Name: name, Image: reference, Failure: failure}
	if failure == nil {
		resolved.Digest, resolved.PinnedReference = image.digest, image.pinned(reference)
		resolved.Provenance = image.provenance()
	}
	return resolved, image
}

// container also returns the configs of the platforms that the pod may land on.
func (s service) container(request *pb.ResolvePodRequest, identity *pb.PodIdentity, spec *podSpec, container corev1.Container) (*pb.ResolvedContainer, configList) {
	bare := &pb.ResolvedContainer{Name: container.Name, Image: container.Image}
	if bare.Skipped = request.SkipWithCommand && len(container.Command) > 0; bare.Skipped {
		return bare, nil
	}
	resolved, image := s.pin(identity, container.Name, container.Image)
	if resolved.Failure != nil {
		return resolved, nil
	}
	caveat := func(reason, message string) {
		resolved.Provenance.Caveats = append(resolved.Provenance.Caveats, &pb.Caveat{Reason: reason, Message: message})
	}
	switch policy := pullPolicy(container); {
	case policy == corev1.PullNever:
		caveat(imgmeta.CaveatNeverPulled, "the pull policy is Never")
	case policy == corev1.PullIfNotPresent && !strings.Contains(container.Image, "@"):
		caveat(imgmeta.CaveatNodeMayHoldOlder, "a node may run a copy of this tag that it already has")
	}
	if request.DigestsOnly {
		return resolved, nil
	}

	configs, failure := image.forPlatforms(spec.platforms()...)
	if failure == nil && len(command(container, configs[0])) == 0 {
		failure = because(imgmeta.ErrInvalidRequest, "neither the container nor its image has a command")
	}
	if bare.Failure = failure; failure != nil {
		return bare, nil
	}
	first := configs[0]
	resolved.Config, resolved.Command, resolved.Platforms = first, command(container, first), platformsOf(image.Configs)
	resolved.PlatformsAgree = !slices.ContainsFunc(configs, func(other *pb.ImageConfig) bool {
		return !slices.Equal(command(container, other), resolved.Command)
	})
	user := spec.user(container, first)
	usersAgree := !slices.ContainsFunc(configs, func(other *pb.ImageConfig) bool { return spec.user(container, other) != user })
	if usersAgree && !strings.HasPrefix(first.Platform, "windows/") {
		id, err := strconv.ParseUint(user, 10, 31)
		if resolved.UidInPasswd = err != nil; err == nil {
			uid := uint32(id)
			resolved.Uid = &uid
		}
	}
	if !resolved.PlatformsAgree || !usersAgree || slices.ContainsFunc(configs, func(other *pb.ImageConfig) bool {
		return other.WorkingDir != first.WorkingDir || !slices.Equal(other.Env, first.Env)
	}) {
		caveat(imgmeta.CaveatPlatformsDiffer, strings.Join(platformsOf(configs), " and ")+" differ")
	}
	if request.AllPlatforms {
		resolved.AllConfigs = configs
	}
	return resolved, configs
}

// user is the ID or name that a container runs as.
func (p podSpec) user(container corev1.Container, config *pb.ImageConfig) string {
	id := p.SecurityContext.RunAsUser
	if container.SecurityContext != nil {
		id = cmp.Or(container.SecurityContext.RunAsUser, id)
	}
	if id != nil {
		return strconv.FormatInt(*id, 10)
	}
	user, _, _ := strings.Cut(config.User, ":")
	return cmp.Or(user, "0")
}

// pullPolicy has the API server's default.
func pullPolicy(container corev1.Container) corev1.PullPolicy {
	name := container.Image[strings.LastIndex(container.Image, "/")+1:]
	if strings.HasSuffix(name, ":latest") || !strings.Contains(name, ":") {
		return cmp.Or(container.ImagePullPolicy, corev1.PullAlways)
	}
	return cmp.Or(container.ImagePullPolicy, corev1.PullIfNotPresent)
}

func command(container corev1.Container, config *pb.ImageConfig) []string {
	switch {
	case len(container.Command) > 0:
		return slices.Concat(container.Command, container.Args)
	case len(container.Args) > 0:
		return slices.Concat(escaped(config.Entrypoint), container.Args)
	}
	return escaped(slices.Concat(config.Entrypoint, config.Cmd))
}

func escaped(words []string) (result []string) {
	for _, word := range words {
		result = append(result, strings.ReplaceAll(word, "$", "$$"))
	}
	return result
}
