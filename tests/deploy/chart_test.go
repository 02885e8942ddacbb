package deploy

import (
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	policyv1 "k8s.io/api/policy/v1"

	"imgmeta.example/rig"
)

func TestChartsLint(t *testing.T) {
	_, err := rig.Helm(t, nil, "lint", "--strict", rig.LibraryChart, rig.ServiceChart, rig.WebhookChart)
	succeeds(t, err)
}

func TestChartsNameTheDaemonsVersion(t *testing.T) {
	read := func(path, pattern string) string {
		return regexp.MustCompile(pattern).FindStringSubmatch(string(rig.Must(os.ReadFile(path))))[1]
	}
	for _, chart := range []string{rig.LibraryChart, rig.ServiceChart, rig.WebhookChart} {
		equal(t, read(chart+"/Chart.yaml", `appVersion: (.*)`), read(rig.Root+"/Cargo.toml", `(?m)^version = "(.*)"`))
	}
}

func TestAChartWithNoImageSaysHowToBuildAndNameOne(t *testing.T) {
	for _, c := range []struct{ chart, settings, dockerfile, key string }{
		{rig.ServiceChart, "admission.enabled=true", "docker/Dockerfile", "imgmeta.image"},
		{rig.WebhookChart, "image.repository=webhook", "docker/Dockerfile", "imgmeta.image"},
		{rig.WebhookChart, "imgmeta.image.repository=daemon", "examples/webhook/Dockerfile", "image"},
	} {
		// Not rig.Helm, which names the images.
		output, err := exec.Command(rig.Program(t, "helm"), "template", c.chart, "--set", c.settings).CombinedOutput()
		want := "docker build -f " + c.dockerfile + " .*--set " + c.key + ".repository="
		if err == nil || !regexp.MustCompile(want).Match(output) {
			t.Errorf("%s: got %v and %s, want %q", c.settings, err, output, want)
		}
	}
}

func TestBadValuesAreRefusedWithTheirName(t *testing.T) {
	for settings, want := range map[string]string{
		"replica=3":                                "replica",
		"imgmeta.registries=null":                  "missing property 'registries'",
		"imgmeta.json.enabled=true":                "http.enabled",
		"imgmeta.acess=read":                       "acess",
		"imgmeta.access=all":                       "access",
		"imgmeta.access=none":                      "read or watch",
		"imgmeta.image.digest=abc":                 "digest",
		"imgmeta.namespaces={Shop}":                "namespaces",
		"imgmeta.aws.roleArn=role":                 "aws.registries",
		"imgmeta.valkey.url=redis://:pw@v.example": "url",
		"tls.secret=a,tls.issuer.name=b":           "only one",
		"imgmeta.azure.registries={a.example},imgmeta.azure.clientId=c": "tenantId",
		"imgmeta.registries.hosts.a.b=-----BEGIN PRIVATE KEY-----":      "hosts",
		"admission.admit={pins}":                                        "admit",
		"admission.timeoutSeconds=31":                                   "timeoutSeconds",
		"admission.enabled=true,tls.secret=a":                           "admission.caBundle",
		"http.enabled=true,http.port=50051":                             "http.port",
		"http.enabled=true,http.containerPort=9464":                     "http.containerPort",
		"imgmeta.diskCache.size=plenty":                                 "size",
		"imgmeta.diskCache.volume.persistentVolumeClaim.claimName=a":    "replicas",
		"imgmeta.node.certsDir=certs.d":                                 "certsDir",
		"imgmeta.node.certsDir=/a,imgmeta.registries.hosts.a.b=c":       "only one",
		"imgmeta.node.plugins.binDir=/a":                                "configFile",
		"imgmeta.access=read,imgmeta.monitoring.workloads.enabled=true": "watch",
		"imgmeta.serviceAccountTokens.enabled=true":                     "accounts",
		"callers[0].namespace=a,callers[0].serviceAccount=b":            "namespaces",

		"imgmeta.serviceAccountTokens.enabled=true,imgmeta.serviceAccountTokens.accounts[0].namespace=a": "audiences",
	} {
		_, err := rig.Helm(t, nil, "template", rig.ServiceChart, "--set", settings)
		if err == nil || !strings.Contains(strings.SplitN(err.Error(), "\n", 2)[1], want) {
			t.Errorf("%s: got %v, want %q", settings, err, want)
		}
	}
}

// Helm drops the default of a key that a file leaves empty.
func TestValuesWithNoDefaultRenderAsWithIt(t *testing.T) {
	const given = "tls.issuer.name=a,admission.enabled=true,admission.user=b,gatekeeper.caSecret=c,imgmeta.valkey.keySecret=k"
	const absent = ",http=null,push=null,podSecurityContext=null,auth.extraAudiences=null,gatekeeper.namespaces=null," +
		"scrapers=null,imgmeta.monitoring.tokenSecret=null,admission.annotations=null," +
		"admission.admit=null,admission.onOutage=null,admission.failurePolicy=null,admission.namespaceSelector=null," +
		"podAnnotations=null,podLabels=null,nodeSelector=null,tolerations=null,callers=null,imgmeta.namespaces=null," +
		"imgmeta.extraArgs=null,imgmeta.extraEnv=null,imgmeta.extraVolumes=null,imgmeta.extraVolumeMounts=null,imgmeta.diskCache.volume=null"
	render := func(settings string) string {
		manifests, err := rig.Helm(t, nil, "template", rig.ServiceChart, "--set", settings)
		succeeds(t, err)
		return manifests
	}
	equal(t, render(given+absent), render(given))
}

func TestServiceInstallsUpgradesAndUninstalls(t *testing.T) {
	// A name that YAML would take for a number.
	n := rig.SharedCluster(t).Namespace(t, "123")
	release := n.Install(rig.ServiceChart, nil)
	kinds := n.Find(t, release.Name)
	slices.Sort(kinds)
	equal(t, slices.Compact(kinds), []string{"ClusterRole", "ClusterRoleBinding", "ConfigMap", "Deployment",
		"NetworkPolicy", "PodDisruptionBudget", "PriorityClass", "Role", "Secret", "Service", "ServiceAccount"})
	survivesANode(t, release)

	// The same name elsewhere must not collide on what is cluster-wide.
	newNamespace(t).InstallAs(release.Name, rig.ServiceChart, nil).Uninstall()

	certificate := func() []byte { return rig.Get[corev1.Secret](n, "secrets/"+release.Name+"-tls").Data["tls.crt"] }
	original := certificate()
	hosts := func(text string) Map { return Map{"hosts": Map{"registry.example:5000": Map{"hosts.toml": text}}} }
	for _, step := range []struct {
		daemon Map
		rolls  bool
	}{
		{Map{}, false},
		{Map{"image": Map{"tag": "next"}}, true},
		{Map{"registries": hosts("# one")}, true},
		{Map{"registries": hosts("# one")}, false},
		{Map{"registries": hosts("# two")}, true},
	} {
		before := rig.JSON(release.Deployment().Spec.Template)
		release.Upgrade(Map{"imgmeta": step.daemon})
		if rolled := before != rig.JSON(release.Deployment().Spec.Template); rolled != step.rolls {
			t.Errorf("%v: rolled is %t", step.daemon, rolled)
		}
	}
	equal(t, certificate(), original)

	release.Uninstall()
	equal(t, n.Find(t, release.Name), nil)
}

func TestWebhookInstallsUpgradesAndUninstalls(t *testing.T) {
	n := newNamespace(t)
	release, ca := installSidecar(n, Map{})
	survivesANode(t, release)

	pod := release.Admit().Spec
	equal(t, *pod.InitContainers[0].RestartPolicy, corev1.ContainerRestartPolicyAlways)
	var mounts []string
	for _, mount := range pod.Containers[0].VolumeMounts {
		mounts = append(mounts, mount.Name)
	}
	// No token: the right to read Secrets stays in the sidecar.
	equal(t, mounts, []string{"tls", "imgmeta-socket"})

	digest := "sha256:" + strings.Repeat("a", 64)
	release.Upgrade(Map{
		"tls":          Map{"secret": "serving", "caBundle": ca.Cert},
		"imgmeta":      Map{"image": Map{"repository": "registry.example/imgmeta", "tag": "next", "digest": digest}},
		"controlPlane": true, "priorityClassName": "system-cluster-critical",
	})
	pod = release.Admit().Spec
	const role = "node-role.kubernetes.io/control-plane"
	equal(t, pod.InitContainers[0].Image, "registry.example/imgmeta:next@"+digest)
	equal(t, pod.NodeSelector, map[string]string{"kubernetes.io/os": "linux", role: ""})
	equal(t, pod.Tolerations[0], corev1.Toleration{Key: role, Operator: "Exists", Effect: "NoSchedule"})
	equal(t, pod.PriorityClassName, "system-cluster-critical")

	release.Uninstall()
	equal(t, n.Find(t, release.Name), nil)
}

// survivesANode also admits the pod under the restricted profile, and checks that each selector finds it.
func survivesANode(t *testing.T, release *rig.Release) {
	t.Helper()
	n, pod := release.Namespace, release.Admit()
	budget := rig.Get[policyv1.PodDisruptionBudget](n, "policy/v1/poddisruptionbudgets/"+release.Name).Spec
	policy := rig.Get[networkingv1.NetworkPolicy](n, "networking.k8s.io/v1/networkpolicies/"+release.Name).Spec
	service := rig.Get[corev1.Service](n, "services/"+release.Name).Spec
	spread := pod.Spec.TopologySpreadConstraints[0]

	equal(t, *release.Deployment().Spec.Replicas, 2)
	equal(t, budget.MaxUnavailable.IntVal, 1)
	equal(t, *pod.Spec.Priority, 1000000)
	equal(t, spread.TopologyKey+" "+string(spread.WhenUnsatisfiable), "kubernetes.io/hostname DoNotSchedule")
	for _, selector := range []map[string]string{budget.Selector.MatchLabels, policy.PodSelector.MatchLabels, service.Selector, spread.LabelSelector.MatchLabels} {
		equal(t, selector, pod.Labels)
	}
	serving := pod.Spec.Containers[0].Ports[0].Name
	equal(t, service.Ports[0].TargetPort.StrVal, serving)
	equal(t, policy.Ingress[0].Ports[0].Port.StrVal, serving)
}

func TestAnEmptyPeerListAdmitsNobody(t *testing.T) {
	n := newNamespace(t)
	release := n.Install(rig.ServiceChart, Map{"networkPolicy": Map{"metricsFrom": []Map{}}})
	ingress := rig.Get[networkingv1.NetworkPolicy](n, "networking.k8s.io/v1/networkpolicies/"+release.Name).Spec.Ingress
	equal(t, len(ingress), 1)
	equal(t, ingress[0].Ports[0].Port.StrVal, "grpc")
}

func TestTheHTTPPortAdmitsAnySourceUntilNarrowed(t *testing.T) {
	n := newNamespace(t)
	http := Map{"enabled": true}
	release := n.Install(rig.ServiceChart, Map{"http": http})
	rules := func() []networkingv1.NetworkPolicyIngressRule {
		return rig.Get[networkingv1.NetworkPolicy](n, "networking.k8s.io/v1/networkpolicies/"+release.Name).Spec.Ingress[2:]
	}
	equal(t, rules()[0].Ports[0].Port.StrVal, release.Admit().Spec.Containers[0].Ports[1].Name)
	equal(t, rules()[0].From, nil)
	release.Upgrade(Map{"http": http, "networkPolicy": Map{"httpFrom": []Map{{"ipBlock": Map{"cidr": "192.0.2.0/24"}}}}})
	equal(t, rules()[0].From[0].IPBlock.CIDR, "192.0.2.0/24")
	release.Upgrade(Map{"http": http, "networkPolicy": Map{"httpFrom": []Map{}}})
	equal(t, len(rules()), 0)
}

// A private GKE cluster lets the API server reach pods on 443 and 10250 only. AKS edits the selector of
// a webhook that does not opt out, and Helm's next upgrade conflicts with that edit.
func TestWebhooksSuitGKEAndAKS(t *testing.T) {
	service := newNamespace(t).Install(rig.ServiceChart, Map{"admission": Map{"enabled": true, "annotations": Map{"team": "platform"}}})
	example, _ := installSidecar(newNamespace(t), Map{})
	for release, flag := range map[*rig.Release]string{service: "--http-listen=0.0.0.0:10250", example: "--listen=:10250"} {
		configuration := webhookConfiguration(t, release)
		equal(t, configuration.Annotations["admissions.enforcer/disabled"], "true")

		called := *configuration.Webhooks[0].ClientConfig.Service.Port
		ports := rig.Get[corev1.Service](release.Namespace, "services/"+release.Name).Spec.Ports
		target := ports[slices.IndexFunc(ports, func(p corev1.ServicePort) bool { return p.Port == called })].TargetPort.StrVal
		container := release.Admit().Spec.Containers[0]
		served := slices.IndexFunc(container.Ports, func(p corev1.ContainerPort) bool { return p.Name == target })
		equal(t, container.Ports[served].ContainerPort, 10250)
		equal(t, slices.Contains(container.Args, flag), true)
	}
	equal(t, webhookConfiguration(t, service).Annotations["team"], "platform")
}

func TestOnTheNodesNetworkAPodLeavesTheKubeletsPortAndMakesWay(t *testing.T) {
	values := Map{"hostNetwork": true, "admission": Map{"enabled": true, "timeoutSeconds": 3}}
	release := newNamespace(t).Install(rig.ServiceChart, values)
	deployment := release.Deployment().Spec
	pod := deployment.Template.Spec
	equal(t, []any{pod.HostNetwork, pod.DNSPolicy}, []any{true, corev1.DNSClusterFirstWithHostNet})
	equal(t, slices.Contains(pod.Containers[0].Args, "--http-listen=0.0.0.0:10263"), true)
	equal(t, deployment.Strategy.RollingUpdate.MaxSurge.IntVal, 0)
	equal(t, *hookNamed(webhookConfiguration(t, release), "mutate").TimeoutSeconds, 3)
}

func TestAFolderThatOutlastsItsPodIsHandedOver(t *testing.T) {
	n := newNamespace(t)
	release := n.Install(rig.ServiceChart, nil)
	equal(t, release.Deployment().Spec.Strategy.RollingUpdate.MaxSurge.IntVal, 1)
	release.Upgrade(Map{
		"replicas": 1, "podSecurityContext": Map{"fsGroup": 65532},
		"imgmeta": Map{"diskCache": Map{"volume": Map{"persistentVolumeClaim": Map{"claimName": "cache"}}}},
	})
	pod := release.Admit().Spec
	equal(t, release.Deployment().Spec.Strategy.RollingUpdate.MaxSurge.IntVal, 0)
	equal(t, pod.Volumes[len(pod.Volumes)-1].PersistentVolumeClaim.ClaimName, "cache")
	equal(t, *pod.SecurityContext.FSGroup, 65532)
}

// cert-manager itself is not run. This checks that what it is asked for is what the pods mount.
func TestCertManagerIsAskedForTheMountedSecret(t *testing.T) {
	n := newNamespace(t)
	n.DefineKinds(t, "cert-manager.io", "Certificate", "Issuer")
	service := n.Install(rig.ServiceChart, nil)
	service.Upgrade(Map{"tls": Map{"issuer": Map{"kind": "ClusterIssuer", "name": "internal"}}, "admission": Map{"enabled": true}})
	webhook := n.Install(rig.WebhookChart, nil)

	for release, mounted := range map[*rig.Release]string{
		service: service.Admit().Spec.Volumes[0].Projected.Sources[0].Secret.Name,
		webhook: webhook.Admit().Spec.Volumes[0].Secret.SecretName,
	} {
		spec := rig.Get[struct{ Spec Map }](n, "cert-manager.io/v1/certificates/"+release.Name).Spec
		equal(t, spec["secretName"], any(mounted))
		equal(t, spec["dnsNames"].([]any)[0], any(release.Name+"."+n.Name+".svc"))
		failsSaying(t, n.Do("GET", n.Path("secrets/"+mounted), nil, nil), "not found")
		equal(t, webhookConfiguration(t, release).Annotations["cert-manager.io/inject-ca-from"], n.Name+"/"+release.Name)
	}
}
