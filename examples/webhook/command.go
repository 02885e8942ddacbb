package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/client/imgmetav1"
)

// readingVariable is set on each container whose command was read from its image. Unlike an
// annotation, it cannot be edited once the pod exists.
const readingVariable = "EXAMPLE_WRAPPER_READ"

// reading is the command that the image gave, with the container's own args.
type reading struct {
	// Image is as it was written into the container.
	Image   string   `json:"image"`
	Args    []string `json:"args,omitempty"`
	Command []string `json:"command"`
}

var errWindows = errors.New("the wrapper that fills in " + secretPrefix + " variables runs on Linux only")

// readCommands asks what containers that set no command will run. A refusal says what to change.
func (in *injector) readCommands(ctx context.Context, pod *corev1.Pod, containers []corev1.Container) (map[string]imgmeta.Container, error) {
	if len(containers) == 0 {
		return nil, nil
	}
	// The rest of the spec gives the credentials and platforms. Other images are none of our business.
	asked := *pod
	asked.Spec.Containers = containers
	asked.Spec.InitContainers, asked.Spec.EphemeralContainers, asked.Spec.Volumes = nil, nil, nil
	// The digest lasts for the pod's life, so ask whether the tag has moved.
	resolved, err := in.images.InspectPod(ctx, &asked, imgmeta.MaxAge(time.Millisecond))
	if err != nil {
		return nil, err
	}
	byName := map[string]imgmeta.Container{}
	for _, container := range resolved.Containers {
		if err := refusal(container); err != nil {
			return nil, fmt.Errorf("container %q: %w", container.Name, err)
		}
		byName[container.Name] = container
	}
	return byName, nil
}

func refusal(container imgmeta.Container) error {
	switch {
	case errors.Is(container.Err, imgmeta.ErrCredentialsRejected):
		return fmt.Errorf("%w; add a Secret that can pull it to imagePullSecrets, on the pod or its ServiceAccount", container.Err)
	case container.Err != nil:
		return container.Err
	case strings.HasPrefix(container.Config.GetPlatform(), "windows/"):
		return errWindows
	case len(container.Command) == 0:
		return errors.New("its image has no command; set one")
	}
	if err := container.CertainCommand(); err != nil {
		return fmt.Errorf("%w; set command, or a nodeSelector on kubernetes.io/arch if platforms are the cause", err)
	}
	return nil
}

// pinned names the very image that the command was read from, since a node may hold an older copy
// of the tag. An image that is never pulled, or preloaded, may be on the node under its tag alone.
func pinned(container imgmeta.Container) string {
	isOnNode := container.HasCaveat(imgmeta.CaveatNeverPulled) || container.Provenance.GetCache() == imgmetav1.CacheStatus_CACHE_STATUS_STATIC
	// PinnedReference has no digest where the nodes' mirrors serve the image only by its tag.
	if isOnNode || strings.Contains(container.Image, "@") || !strings.Contains(container.PinnedReference, "@") {
		return container.Image
	}
	return container.Image + "@" + container.Digest
}

// validate refuses an image that no longer fits the command that was read for it: a later webhook or
// an update can change an image, but an update cannot change a command.
func (in *injector) validate(ctx context.Context, pod, old *corev1.Pod) (admitted admission, err error) {
	oldImages := map[string]string{}
	for _, container := range containersOf(old) {
		oldImages[container.Name] = container.Image
	}
	var changed []corev1.Container
	commands := map[string][]string{}
	for _, container := range containersOf(pod) {
		if read, ok := readingOf(container); ok && container.Image != read.Image && container.Image != oldImages[container.Name] {
			container.Command, container.Args = nil, read.Args
			changed, commands[container.Name] = append(changed, container), read.Command
		}
	}
	resolved, err := in.readCommands(ctx, pod, changed)
	if err != nil {
		return admission{}, err
	}
	for _, container := range changed {
		now, wrapped := resolved[container.Name], commands[container.Name]
		if !slices.Equal(now.Command, wrapped) {
			return admission{}, fmt.Errorf("container %q: its image runs %q, but it was wrapped to run %q; create a new pod", container.Name, now.Command, wrapped)
		}
		for _, caveat := range now.Caveats {
			admitted.warnings = append(admitted.warnings, fmt.Sprintf("container %q: %s", container.Name, caveat.GetMessage()))
		}
	}
	return admitted, nil
}

func (r reading) variable() corev1.EnvVar {
	value, _ := json.Marshal(r) // Lists of strings always encode.
	return corev1.EnvVar{Name: readingVariable, Value: string(value)}
}

func readingOf(container corev1.Container) (read reading, ok bool) {
	i := slices.IndexFunc(container.Env, func(v corev1.EnvVar) bool { return v.Name == readingVariable })
	ok = i >= 0 && wrapped(container) && json.Unmarshal([]byte(container.Env[i].Value), &read) == nil
	return read, ok
}
