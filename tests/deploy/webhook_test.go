package deploy

import (
	"errors"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/rig"
)

const webhooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/"

var wrapper = []string{"/example-wrapper/run", "exec"}

func webhookConfiguration(t *testing.T, release *rig.Release) (configuration registrationv1.MutatingWebhookConfiguration) {
	t.Helper()
	release.Namespace.Must(t, "GET", webhooks+release.GlobalName(), nil, &configuration)
	return configuration
}

func buildWebhook(t *testing.T) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), "webhook")
	if output, err := exec.Command("go", "build", "-C", rig.Root+"/examples/webhook", "-o", program).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return program
}

func TestWebhookBehindTheAPIServer(t *testing.T) {
	registry := rig.StartRegistry(t)
	image := registry.Push("team/app:v1", map[string]Map{"amd64": {"Entrypoint": []string{"/app", "--home=$HOME"}, "Cmd": []string{"serve"}}})
	home, shop, rival := newNamespace(t), newTenant(t, registry), newNamespace(t)
	release, ca := installSidecar(home, registry.Values(nil))
	pod := release.Schedule()
	pod.StartDaemon()
	webhook := pod.Start("webhook", buildWebhook(t))
	base := "https://" + webhook.Address(t, "webhook")
	_, err := rig.Fetch(ca.Client(), base+pod.Container("webhook").ReadinessProbe.HTTPGet.Path)
	succeeds(t, err)

	// Nothing routes a Service here, so the API server is given the pod's own address.
	configuration := webhookConfiguration(t, release)
	hook := &configuration.Webhooks[0]
	equal(t, hook.ClientConfig.Service.Namespace+"/"+hook.ClientConfig.Service.Name, home.Name+"/"+release.Name)
	hook.ClientConfig.URL, hook.ClientConfig.Service = new(base+*hook.ClientConfig.Service.Path), nil
	home.Must(t, "PUT", webhooks+configuration.Name, configuration, nil)

	admit := func(pod *corev1.Pod) (corev1.PodSpec, error) {
		var stored corev1.Pod
		err := home.Do("POST", "/api/v1/namespaces/"+pod.Namespace+"/pods?dryRun=All", pod, &stored)
		return stored.Spec, err
	}
	for _, n := range []rig.Namespace{home, rival, shop} {
		n.Must(t, "PATCH", "/api/v1/namespaces/"+n.Name, Map{"metadata": Map{"labels": hook.NamespaceSelector.MatchLabels}}, nil)
	}
	rig.Eventually(t, func() error {
		spec, err := admit(podOf(shop, image.Reference, "pull"))
		if err == nil && len(spec.InitContainers) == 0 {
			return errors.New("the API server does not call the webhook yet")
		}
		return err
	})

	t.Run("a private image is wrapped and pinned", func(t *testing.T) {
		asked := podOf(shop, image.Reference, "pull")
		migrate := asked.Spec.Containers[0]
		migrate.Name, migrate.Args = "migrate", []string{"migrate", "$(DATABASE)"}
		asked.Spec.InitContainers = []corev1.Container{migrate}
		spec, err := admit(asked)
		succeeds(t, err)

		equal(t, spec.InitContainers[0].Args, []string{"install", wrapper[0]})
		equal(t, spec.InitContainers[1].Args, []string{"/app", "--home=$$HOME", "migrate", "$(DATABASE)"})
		equal(t, spec.Containers[0].Args, []string{"/app", "--home=$$HOME", "serve"})
		for _, container := range []corev1.Container{spec.InitContainers[1], spec.Containers[0]} {
			equal(t, container.Image, image.Pinned())
			equal(t, container.Command, wrapper)
			equal(t, container.VolumeMounts[0].MountPath, filepath.Dir(wrapper[0]))
		}

		// As when a later webhook adds a container: that one is wrapped, and no other twice.
		added := asked.Spec.Containers[0]
		added.Name = "added"
		asked.Spec = spec
		asked.Spec.Containers = append(slices.Clone(spec.Containers), added)
		again, err := admit(asked)
		succeeds(t, err)
		equal(t, len(again.InitContainers), 2)
		equal(t, again.Containers[0], spec.Containers[0])
		equal(t, again.Containers[1].Command, wrapper)
	})

	t.Run("a pod without access is told what to do", func(t *testing.T) {
		_, err := admit(podOf(rival, image.Reference))
		failsSaying(t, err, "denied the request", `container "app"`, "CREDENTIALS_REJECTED", "imagePullSecrets")
		// Naming another namespace's Secret gets nothing, though the image is cached.
		_, err = admit(podOf(rival, image.Reference, "pull"))
		failsSaying(t, err, "CREDENTIALS_REJECTED", rival.Name+"/pull")
	})

	t.Run("a command that depends on the node is not guessed", func(t *testing.T) {
		split := registry.Push("team/split:v1", map[string]Map{"amd64": {"Cmd": []string{"/x86"}}, "arm64": {"Cmd": []string{"/arm"}}})
		asked := podOf(shop, split.Reference, "pull")
		_, err := admit(asked)
		failsSaying(t, err, "nodeSelector")
		asked.Spec.NodeSelector = map[string]string{"kubernetes.io/arch": "arm64"}
		spec, err := admit(asked)
		succeeds(t, err)
		equal(t, spec.Containers[0].Args, []string{"/arm"})
	})

	t.Run("with the registry stopped, a known image is still admitted", func(t *testing.T) {
		registry.Kill()
		asked := podOf(shop, image.Reference, "pull")
		for _, policy := range []corev1.PullPolicy{corev1.PullIfNotPresent, corev1.PullAlways} {
			asked.Spec.Containers[0].ImagePullPolicy = policy
			spec, err := admit(asked)
			succeeds(t, err)
			equal(t, spec.Containers[0].Image, image.Pinned())
		}
		_, err := admit(podOf(shop, registry.Host+"/team/unknown:v1", "pull"))
		failsSaying(t, err, "failed calling webhook", "REGISTRY_UNAVAILABLE")
	})

	t.Run("a dead webhook blocks every pod but its own", func(t *testing.T) {
		webhook.Kill()
		own := release.Admit()
		lookalike := podOf(home, image.Reference)
		lookalike.Labels = own.Labels
		_, err := admit(lookalike)
		failsSaying(t, err, "failed calling webhook")
	})
}

func TestWrapperFillsInSecretsAndRunsTheCommand(t *testing.T) {
	dir := t.TempDir()
	installed := filepath.Join(dir, "run")
	succeeds(t, exec.Command(buildWebhook(t), "install", installed).Run())

	command := exec.Command(installed, "exec", "sh", "-c", `printf '%s %s' "$PASSWORD" "$1"`, "sh", "--flag")
	command.Env = append(command.Environ(), "PASSWORD=secretfile:"+rig.Write(dir, "password", "hunter2"))
	equal(t, string(rig.Must(command.Output())), "hunter2 --flag")
}
