package deploy

import (
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/rig"
)

func TestDoctorNamesTheMendForEachFault(t *testing.T) {
	e := newEnforced(t, Map{"objectSelector": Map{"matchLabels": map[string]string{"judged": "yes"}}})
	home := e.release.Namespace
	// It waits for a report with these words, since the API server reads its webhooks from a cache.
	reports := func(namespace, image string, words ...string) {
		t.Helper()
		rig.Eventually(t, func() error {
			command := exec.Command(rig.Daemon(t), "doctor", "--kubeconfig="+home.Kubeconfig(), "-n", namespace, "--image", image)
			output, _ := command.CombinedOutput() // The exit code is among the words.
			report := fmt.Sprint(string(output), "exit ", command.ProcessState.ExitCode())
			if strings.Contains(report, enforcedToken) {
				t.Fatalf("the token is shown:\n%s", report)
			}
			for _, word := range words {
				if !strings.Contains(report, word) {
					return errors.New(word + " is not in:\n" + report)
				}
			}
			return nil
		})
	}
	says := func(words ...string) { t.Helper(); reports(e.shop.Name, e.app.Reference, words...) }
	breaking := func(collection, name, hook string, edit func(*registrationv1.MutatingWebhook), words ...string) {
		t.Helper()
		var configuration registrationv1.MutatingWebhookConfiguration
		home.Must(t, "GET", collection+name, nil, &configuration)
		sound := hookNamed(configuration, hook)
		broken := sound.DeepCopy()
		edit(broken)
		home.Must(t, "PATCH", collection+name, Map{"webhooks": []any{broken}}, nil)
		says(append(words, "exit 6")...)
		home.Must(t, "PATCH", collection+name, Map{"webhooks": []any{sound}}, nil)
	}

	// No controller or kubelet runs, so the test makes the replicas and reports on them.
	says("0 of 2 are ready", "exit 6")
	var replicas []string
	for range 2 {
		template := e.release.Deployment().Spec.Template
		pod := corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
		pod.Name = rig.Unique("replica")
		home.Must(t, "POST", home.Path("pods"), pod, nil)
		home.Must(t, "PATCH", home.Path("pods/"+pod.Name+"/status"), Map{"status": Map{
			"containerStatuses": []Map{{"name": "imgmeta", "state": Map{"waiting": Map{"reason": "ImagePullBackOff"}}}},
		}}, nil)
		replicas = append(replicas, pod.Name)
	}
	says("ImagePullBackOff", "set imgmeta.image")
	for _, name := range replicas {
		home.Must(t, "PATCH", home.Path("pods/"+name+"/status"), Map{"status": Map{"conditions": []Map{{"type": "Ready", "status": "True"}}}}, nil)
	}

	says("CREDENTIALS_REJECTED", "imgmeta explain", "exit 6")
	e.shop.Must(t, "PATCH", e.shop.Path("serviceaccounts/default"), Map{"imagePullSecrets": []Map{{"name": "pull"}}}, nil)
	says("gets its digest", "a bad image is refused", "exit 0")

	bystander := newNamespace(t)
	reports(bystander.Name, e.app.Reference, "takes no part", "exit 6")
	label(t, bystander, "imgmeta/admit", "true")
	says("imgmeta/admit=true", "--overwrite", "exit 6")
	label(t, bystander, "imgmeta/admit", "warn")
	reports(bystander.Name, e.app.Reference, "gets a warning", "exit 0")

	mutator, validator := mutatingName(e.release), e.release.GlobalName()
	stale := func(hook *registrationv1.MutatingWebhook) { *hook.ClientConfig.Service.Path += "x" }
	breaking(mutating, mutator, "mutate", stale, "without the daemon's answer", "helm upgrade")
	breaking(validating, validator, "validate", stale, "unjudged", "helm upgrade")
	breaking(mutating, mutator, "mutate", func(hook *registrationv1.MutatingWebhook) {
		hook.FailurePolicy, hook.ClientConfig.CABundle = new(registrationv1.Fail), []byte(rig.NewCA().Cert)
	}, "shows its token", "/mutate/TOKEN")
	breaking(validating, validator, "doctor", func(hook *registrationv1.MutatingWebhook) {
		hook.ClientConfig.CABundle = []byte(rig.NewCA().Cert)
	}, "x509", "admission.caBundle")

	e.daemon.Kill()
	says("FAULT    connection", "exit 6")
	home.Must(t, "DELETE", home.Path("apps/v1/deployments/"+e.release.Name), nil, nil)
	says("still registered", "kubectl delete mutatingwebhookconfigurations/"+mutator)
	e.release.Uninstall()
	says("not installed", "exit 6")
}
