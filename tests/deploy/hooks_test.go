package deploy

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/rig"
)

const (
	mutating   = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/"
	validating = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/"
)

func webhookConfiguration(t *testing.T, release *rig.Release) (configuration registrationv1.MutatingWebhookConfiguration) {
	t.Helper()
	release.Namespace.Must(t, "GET", mutating+mutatingName(release), nil, &configuration)
	return configuration
}

// mutatingName is that of the release's MutatingWebhookConfiguration.
func mutatingName(release *rig.Release) string {
	if release.Chart() == rig.WebhookChart {
		return release.GlobalName()
	}
	return "zz-" + release.GlobalName()
}

// hookNamed finds one of the service's webhooks by the first label of its name.
func hookNamed(configuration registrationv1.MutatingWebhookConfiguration, name string) registrationv1.MutatingWebhook {
	hooks := configuration.Webhooks
	return hooks[slices.IndexFunc(hooks, func(hook registrationv1.MutatingWebhook) bool { return strings.HasPrefix(hook.Name, name+".") })]
}

// mutateClient is how the API server calls the service's /mutate.
func mutateClient(t *testing.T, release *rig.Release) registrationv1.WebhookClientConfig {
	t.Helper()
	return hookNamed(webhookConfiguration(t, release), "mutate").ClientConfig
}

// route checks that a release's webhook names its Service, and gives the API server the pod's own address,
// since nothing routes a Service here.
func route(t *testing.T, release *rig.Release, collection, address string) {
	t.Helper()
	n, path := release.Namespace, collection+release.GlobalName()
	var configuration registrationv1.MutatingWebhookConfiguration
	n.Must(t, "GET", path, nil, &configuration)
	hook := configuration.Webhooks[0]
	service := hook.ClientConfig.Service
	equal(t, service.Namespace+"/"+service.Name, n.Name+"/"+release.Name)
	ports := rig.Get[corev1.Service](n, "services/"+release.Name).Spec.Ports
	equal(t, fmt.Sprint(ports[len(ports)-1].Port, ports[len(ports)-1].TargetPort.StrVal), fmt.Sprint(*service.Port, "https"))
	client := Map{"service": nil, "url": "https://" + address + *service.Path}
	n.Must(t, "PATCH", path, Map{"webhooks": []Map{{"name": hook.Name, "clientConfig": client}}}, nil)
}

// optIn labels namespaces as the release's webhook asks.
func optIn(t *testing.T, release *rig.Release, namespaces ...rig.Namespace) {
	t.Helper()
	labels := webhookConfiguration(t, release).Webhooks[0].NamespaceSelector.MatchLabels
	for _, n := range namespaces {
		n.Must(t, "PATCH", "/api/v1/namespaces/"+n.Name, Map{"metadata": Map{"labels": labels}}, nil)
	}
}

// admit is the spec that the API server would store.
func admit(t *testing.T, pod *corev1.Pod) (corev1.PodSpec, error) {
	var stored corev1.Pod
	err := rig.SharedCluster(t).Do("POST", "/api/v1/namespaces/"+pod.Namespace+"/pods?dryRun=All", pod, &stored)
	return stored.Spec, err
}

func admitted(t *testing.T, pod *corev1.Pod) corev1.PodSpec {
	t.Helper()
	spec, err := admit(t, pod)
	succeeds(t, err)
	return spec
}

// setImage changes the image of a stored pod's container "app", and returns what is stored then.
func setImage(n rig.Namespace, pod, image string) (string, error) {
	var stored corev1.Pod
	err := n.Do("PATCH", n.Path("pods/"+pod), Map{"spec": Map{"containers": []Map{{"name": "app", "image": image}}}}, &stored)
	if err != nil {
		return "", err
	}
	return stored.Spec.Containers[0].Image, nil
}
