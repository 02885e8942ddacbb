package deploy

import (
	"errors"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/rig"
)

var wrapper = []string{"/example-wrapper/run", "exec"}

func buildWebhook(t *testing.T) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), "webhook")
	if output, err := exec.Command("go", "build", "-C", rig.Root+"/examples/webhook", "-o", program).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return program
}

// secretPod is podOf, with a variable for the wrapper to fill in.
func secretPod(n rig.Namespace, image string, pullSecrets ...string) *corev1.Pod {
	pod := podOf(n, image, pullSecrets...)
	pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "PASSWORD", Value: "secretfile:/password"}}
	return pod
}

func renamed(container corev1.Container, name string) corev1.Container {
	container.Name = name
	return container
}

func TestWebhookBehindTheAPIServer(t *testing.T) {
	registry := rig.StartRegistry(t)
	config := Map{"Entrypoint": []string{"/app", "--home=$HOME"}, "Cmd": []string{"serve"}}
	pushed := registry.Push("team/app:v1", map[string]Map{"amd64": config})
	image, unknown := pushed.Reference, registry.Host+"/team/unknown:v1"
	home, shop, rival := newNamespace(t), newTenant(t, registry), newNamespace(t)
	release, ca := installSidecar(home, registry.Values(nil))
	pod := release.Schedule()
	pod.StartDaemon()
	webhook := pod.Start("webhook", buildWebhook(t))
	address := webhook.Address(t, "webhook")
	_, err := rig.Fetch(ca.Client(), "https://"+address+pod.Container("webhook").ReadinessProbe.HTTPGet.Path)
	succeeds(t, err)

	route(t, release, mutating, address)
	route(t, release, validating, address)
	optIn(t, release, home, rival, shop)
	rig.Eventually(t, func() error {
		spec, err := admit(t, secretPod(shop, image, "pull"))
		if err == nil && len(spec.InitContainers) == 0 {
			return errors.New("the API server does not call the webhook yet")
		}
		return err
	})
	running := secretPod(shop, image, "pull")
	shop.Must(t, "POST", shop.Path("pods"), running, nil)

	t.Run("containers that ask for a secret are wrapped", func(t *testing.T) {
		asked := secretPod(shop, image, "pull")
		app := asked.Spec.Containers[0]
		migrate, own, bystander := renamed(app, "migrate"), renamed(app, "own"), renamed(app, "bystander")
		migrate.Args = []string{"migrate", "$(DATABASE)"}
		// Neither of these needs its image read.
		own.Image, own.Command, own.Args = unknown, []string{"/own"}, []string{"--flag"}
		bystander.Image, bystander.Env = unknown, nil
		asked.Spec.InitContainers, asked.Spec.Containers = []corev1.Container{migrate}, []corev1.Container{app, own, bystander}
		spec := admitted(t, asked)

		equal(t, spec.InitContainers[0].Args, []string{"install", wrapper[0]})
		equal(t, spec.InitContainers[1].Args, []string{"/app", "--home=$$HOME", "migrate", "$(DATABASE)"})
		equal(t, spec.Containers[0].Args, []string{"/app", "--home=$$HOME", "serve"})
		equal(t, spec.Containers[1].Args, []string{"/own", "--flag"})
		for _, container := range []corev1.Container{spec.InitContainers[1], spec.Containers[0], spec.Containers[1]} {
			equal(t, container.Command, wrapper)
			equal(t, container.VolumeMounts[0].MountPath, filepath.Dir(wrapper[0]))
		}
		equal(t, spec.Containers[0].Image, image+"@"+pushed.Digest)
		equal(t, spec.Containers[1].Image, unknown)
		equal(t, spec.Containers[2].Command, nil)
	})

	t.Run("what a second injector did is kept, and what it added is wrapped", func(t *testing.T) {
		asked := secretPod(shop, image, "pull")
		added := renamed(asked.Spec.Containers[0], "added")
		asked.Spec = admitted(t, asked)
		app := &asked.Spec.Containers[0]
		app.Command, app.Args = []string{"/second"}, slices.Concat(app.Command, app.Args)
		added.VolumeMounts = app.VolumeMounts
		asked.Spec.InitContainers = slices.Insert(asked.Spec.InitContainers, 0, added)
		spec := admitted(t, asked)

		equal(t, spec.Containers, asked.Spec.Containers)
		equal(t, len(spec.InitContainers), 2)
		equal(t, spec.InitContainers[0], asked.Spec.InitContainers[1])
		equal(t, spec.InitContainers[1].Command, wrapper)
	})

	t.Run("an update may change the image but not what it runs", func(t *testing.T) {
		config["User"] = "1000"
		_, err := setImage(shop, running.Name, registry.Push("team/app:v2", map[string]Map{"amd64": config}).Reference)
		succeeds(t, err)
		other := registry.PushApp("team/app:v3", "/moved").Reference
		rig.Eventually(t, func() error {
			err := shop.Do("PATCH", shop.Path("pods/"+running.Name+"?dryRun=All"), Map{"spec": Map{"containers": []Map{{"name": "app", "image": other}}}}, nil)
			if err == nil {
				return errors.New("the update was admitted")
			}
			failsSaying(t, err, "denied the request", "/moved", "create a new pod")
			return nil
		})
	})

	t.Run("a Windows pod is never given the Linux wrapper", func(t *testing.T) {
		asked := secretPod(shop, unknown)
		asked.Spec.OS = &corev1.PodOS{Name: corev1.Windows}
		asked.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{RunAsNonRoot: new(true)}
		_, err := admit(t, asked)
		failsSaying(t, err, "Linux only")
		asked.Spec.Containers[0].Env = nil
		equal(t, admitted(t, asked).InitContainers, nil)

		asked = secretPod(shop, unknown)
		asked.Spec.NodeSelector = map[string]string{"kubernetes.io/os": "windows"}
		_, err = admit(t, asked)
		failsSaying(t, err, "Linux only")

		asked = secretPod(shop, registry.Push("team/windows:v1", map[string]Map{"windows/amd64": {"Cmd": []string{"app.exe"}}}).Reference, "pull")
		_, err = admit(t, asked)
		failsSaying(t, err, "Linux only")
	})

	t.Run("a pod without access is told what to do", func(t *testing.T) {
		_, err := admit(t, secretPod(rival, image))
		failsSaying(t, err, "denied the request", `container "app"`, "CREDENTIALS_REJECTED", "imagePullSecrets")
		// Naming another namespace's Secret gets nothing, though the image is cached.
		_, err = admit(t, secretPod(rival, image, "pull"))
		failsSaying(t, err, "CREDENTIALS_REJECTED", rival.Name+"/pull")
	})

	t.Run("a command that depends on the node is not guessed", func(t *testing.T) {
		split := registry.Push("team/split:v1", map[string]Map{"amd64": {"Cmd": []string{"/x86"}}, "arm64": {"Cmd": []string{"/arm"}}})
		asked := secretPod(shop, split.Reference, "pull")
		_, err := admit(t, asked)
		failsSaying(t, err, "nodeSelector")
		asked.Spec.NodeSelector = map[string]string{"kubernetes.io/arch": "arm64"}
		equal(t, admitted(t, asked).Containers[0].Args, []string{"/arm"})
	})

	t.Run("with the registry stopped, a known image is still admitted", func(t *testing.T) {
		registry.Kill()
		asked := secretPod(shop, image, "pull")
		for _, policy := range []corev1.PullPolicy{corev1.PullIfNotPresent, corev1.PullAlways} {
			asked.Spec.Containers[0].ImagePullPolicy = policy
			equal(t, admitted(t, asked).Containers[0].Command, wrapper)
		}
		_, err := admit(t, secretPod(shop, unknown, "pull"))
		failsSaying(t, err, "failed calling webhook", "REGISTRY_UNAVAILABLE")
	})

	t.Run("a dead webhook blocks every new pod but its own", func(t *testing.T) {
		webhook.Kill()
		own := release.Admit()
		lookalike := podOf(home, image)
		lookalike.Labels = own.Labels
		_, err := admit(t, lookalike)
		failsSaying(t, err, "failed calling webhook")
		shop.Must(t, "PATCH", shop.Path("pods/"+running.Name), Map{"metadata": Map{"labels": Map{"edited": "yes"}}}, nil)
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
