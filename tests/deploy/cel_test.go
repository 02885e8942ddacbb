package deploy

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"imgmeta.example/rig"
)

const (
	celPolicy     = rig.Root + "/policies/kubernetes/images.yaml"
	kyvernoPolicy = rig.Root + "/policies/kyverno/validating-policy.yaml"
)

func TestKyvernosValidatingPolicyHasTheSameRules(t *testing.T) {
	rules := func(file string) string {
		_, rest, found := strings.Cut(string(rig.Must(os.ReadFile(file))), "\n  matchConstraints:")
		equal(t, found, true)
		rules, _, _ := strings.Cut(rest, "---\n")
		return rules
	}
	equal(t, rules(kyvernoPolicy), rules(celPolicy))
}

// sparesAReplacement plays the controller of a revision that runs, and then loses its pull secret.
func sparesAReplacement(e *enforced, pod *corev1.Pod) {
	t := e.t
	secret := rig.Get[corev1.Secret](e.shop, "secrets/pull")
	e.shop.Must(t, "POST", e.shop.Path("secrets"), Map{"metadata": Map{"name": "brief"}, "type": secret.Type, "data": secret.Data}, nil)
	pod.APIVersion, pod.Kind, pod.GenerateName, pod.Name = "v1", "Pod", "", "first"
	pod.Spec.ImagePullSecrets = []corev1.LocalObjectReference{{Name: "brief"}}
	pod.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsNonRoot: new(true)}
	pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: "web", UID: "runs", Controller: new(true)}}
	create := func(flags ...string) (string, error) {
		return kubectl(t, e.shop, pod, append(flags, "create", "-f-", "--as=system:kube-controller-manager", "--as-group=system:masters")...)
	}
	succeeds(t, second(create()))
	status := Map{"name": pod.Spec.Containers[0].Name, "image": "app", "imageID": e.app.Digest, "state": Map{"running": Map{}}}
	succeeds(t, second(e.patch("first/status", Map{"status": Map{"containerStatuses": []Map{status}}})))
	e.shop.Must(t, "DELETE", e.shop.Path("secrets/brief"), nil, nil)

	pod.Name = "next"
	rig.Eventually(t, func() error {
		if output, err := create("--dry-run=server"); err != nil || !strings.Contains(output, "this revision has run") {
			return fmt.Errorf("not admitted as a replacement: %s", output)
		}
		return nil
	})
	root, unpulled := pod.DeepCopy(), pod.DeepCopy()
	root.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: new(int64(0))}
	unpulled.OwnerReferences[0].UID, unpulled.Spec.Containers[0].ImagePullPolicy = "new", corev1.PullNever
	for _, pod = range []*corev1.Pod{root, unpulled} {
		if output, _ := create("--dry-run=server"); !strings.Contains(output, "could not be read") {
			t.Errorf("%s is not refused: %s", rig.JSON(pod.Spec), output)
		}
	}
}

func TestTheAPIServersOwnPolicyJudgesByFacts(t *testing.T) {
	e := newEnforced(t, nil)
	registry, shop := e.registry, e.shop
	labels := Map{"org.opencontainers.image.source": "https://example.com"}
	push := func(tag string, configs map[string]Map) string {
		return registry.Push("team/app:"+tag, configs).Reference
	}
	as := func(tag, user string) string {
		return push(tag, map[string]Map{"amd64": {"Cmd": []string{"/app"}, "User": user, "Labels": labels}})
	}
	old := as("old", "1000")
	registry.Created = time.Now().Add(-89 * 24 * time.Hour)
	good, root := as("good", "1000:0"), as("root", "")
	podRunning := func(image string) *corev1.Pod {
		pod := podOf(shop, image, "pull")
		pod.Spec.SecurityContext, pod.Spec.Containers[0].SecurityContext = nil, nil
		return pod
	}
	label(t, shop, "pod-security.kubernetes.io/enforce", nil)
	rig.Eventually(t, func() error { return second(e.try(podRunning(old))) })
	elder := e.create(podRunning(old))

	label(t, shop, "imgmeta/policies", "enabled")
	succeeds(t, second(kubectl(t, shop, nil, "apply", "-f", celPolicy)))
	t.Cleanup(func() { succeeds(t, second(kubectl(t, shop, nil, "delete", "-f", celPolicy))) })
	refused(t, func() error { return second(e.try(podRunning(root))) }, "imgmeta-images", "may run as root")

	onTwo := func(tag string, other Map, platform string) string {
		return push(tag, map[string]Map{"amd64": {"Cmd": []string{"/app"}, "User": "1000", "Labels": labels}, platform: other})
	}
	for name, c := range map[string]struct {
		image   string
		edit    func(*corev1.PodSpec)
		refusal string
	}{
		"a sound image":               {image: good},
		"a name":                      {image: as("named", "app"), refusal: "may run as root"},
		"zero in another spelling":    {image: as("zero", "+00"), refusal: "may run as root"},
		"a user that holds syntax":    {image: as("syntax", "x,app=1000"), refusal: "may run as root"},
		"a name that starts as an id": {image: as("long", strings.Repeat("1", 70)+"x"), refusal: "may run as root"},
		"root on one platform": {
			image: onTwo("half", Map{"Cmd": []string{"/app"}, "Labels": labels}, "arm64"), refusal: "may run as root",
		},
		"no label on one platform": {
			image: onTwo("bare", Map{"Cmd": []string{"/app"}, "User": "1000"}, "arm64"), refusal: "lacks the label",
		},
		"an old image": {image: old, refusal: "not built in the last 90 days"},
		"runAsUser over a root image": {image: root, edit: func(spec *corev1.PodSpec) {
			spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: new(int64(7))}
		}},
		"runAsUser 0": {image: good, refusal: "may run as root", edit: func(spec *corev1.PodSpec) {
			spec.Containers[0].SecurityContext = &corev1.SecurityContext{RunAsUser: new(int64(0))}
		}},
		"a root init container": {image: good, refusal: "may run as root", edit: func(spec *corev1.PodSpec) {
			spec.InitContainers = []corev1.Container{{Name: "a", Image: root}}
		}},
		"a Windows administrator": {image: good, refusal: "may run as root", edit: func(spec *corev1.PodSpec) {
			spec.SecurityContext = &corev1.PodSecurityContext{WindowsOptions: &corev1.WindowsSecurityContextOptions{RunAsUserName: new("ContainerAdministrator")}}
		}},
		"the node's own copy": {image: good, refusal: "could not be read", edit: func(spec *corev1.PodSpec) {
			spec.Containers[0].ImagePullPolicy = corev1.PullNever
		}},
		"a missing image": {image: good + "x", refusal: "would not start: IMAGE_NOT_FOUND"},
	} {
		t.Run(name, func(t *testing.T) {
			pod := podRunning(c.image)
			if c.edit != nil {
				c.edit(&pod.Spec)
			}
			if _, err := e.try(pod); c.refusal == "" {
				succeeds(t, err)
			} else {
				failsSaying(t, err, "imgmeta-images", c.refusal)
			}
		})
	}

	// Only what a request adds is judged.
	succeeds(t, second(e.patch(elder.Name, annotating("note", "any"))))
	succeeds(t, second(e.debug(elder, good)))
	failsSaying(t, second(e.debug(elder, root, corev1.EnvVar{Name: "imgmeta.users", Value: "1"})), "may run as root")
	failsSaying(t, second(e.patch(elder.Name, withImage(root))), "may run as root")
	succeeds(t, second(e.patch(elder.Name, withImage(good))))

	sparesAReplacement(e, podRunning(good))

	unguarded := newTenant(t, registry)
	label(t, unguarded, "imgmeta/policies", "enabled")
	copied := podOf(unguarded, good, "pull")
	copied.Annotations = rig.Must(e.try(podRunning(good))).Annotations
	refused(t, func() error { return second(admit(t, copied)) }, "imgmeta/admit=enabled")

	label(t, shop, "imgmeta/admit", "warn")
	rig.Eventually(t, func() error { return second(e.try(podRunning(root))) })
	label(t, shop, "imgmeta/admit", "enabled")
	refused(t, func() error { return second(e.try(podRunning(root))) }, "may run as root")

	e.daemon.Kill()
	failsSaying(t, second(e.try(podRunning(good))), "imgmeta did not answer")
	e.release.Uninstall()
	rig.Eventually(t, func() error { return second(e.try(podRunning(root))) })
}
