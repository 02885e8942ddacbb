package deploy

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/client/imgmetav1"
	"imgmeta.example/rig"
)

func TestMirrorProxyAndPullSecretValuesReachTheDaemon(t *testing.T) {
	var tunnel atomic.Value
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tunnel.Store(r.Host)
		w.WriteHeader(http.StatusBadGateway)
	}))
	defer proxy.Close()
	mirror := rig.StartRegistry(t)
	mirror.PushApp("team/app:v1", "/app")
	home, tenant := newTenant(t, mirror), newNamespace(t)

	release, _ := installSidecar(home, Map{
		"access": "read",
		"proxy":  Map{"https": proxy.URL, "noProxy": []string{"127.0.0.1", "localhost"}},
		"registries": Map{
			"allow":      []string{"mirrored.example:5000", "proxied.example"},
			"pullSecret": "pull",
			"hosts": Map{"mirrored.example:5000": Map{
				"hosts.toml": fmt.Sprintf("[host.%q]\nca = \"mirror.crt\"\n", "https://"+mirror.Host),
				"mirror.crt": mirror.CA.Cert,
			}},
		},
	})
	pod := release.Schedule()
	pod.StartDaemon()
	client := sidecarClient(t, pod)

	succeeds(t, lookUp(t, client, podOf(tenant, "mirrored.example:5000/team/app:v1")))
	equal(t, tunnel.Load(), nil)
	failsWith(t, lookUp(t, client, podOf(tenant, "proxied.example/app:v1")), imgmeta.ErrRegistryUnavailable)
	equal(t, tunnel.Load(), any("proxied.example:443"))
	failsWith(t, lookUp(t, client, podOf(tenant, "other.example/app:v1")), imgmeta.ErrRegistryNotAllowed)
}

// No cloud is called: the daemon is asked only which sources it would try.
func TestCloudValuesGiveEachCloudItsHostsAndToken(t *testing.T) {
	const provider = "projects/1/locations/global/workloadIdentityPools/pool/providers/cluster"
	hosts := map[string]string{"aws": "123456789012.dkr.ecr.eu-west-1.amazonaws.com", "azure": "acme.azurecr.io", "google": "europe-docker.pkg.dev"}
	home, trusted, other := newNamespace(t), newNamespace(t), newNamespace(t)
	values := Map{
		"access":     "read",
		"registries": Map{"allow": []string{hosts["aws"], hosts["azure"], hosts["google"]}},
		"aws":        Map{"roleArn": "arn:aws:iam::123456789012:role/imgmeta"},
		"azure":      Map{"clientId": "client", "tenantId": "tenant", "authorityHost": "https://" + rig.FreeAddress()},
		"google":     Map{"identityProvider": provider},
		"extraEnv":   []Map{{"name": "AWS_EC2_METADATA_DISABLED", "value": "true"}},
	}
	for cloud, host := range hosts {
		values[cloud].(Map)["registries"], values[cloud].(Map)["namespaces"] = []string{host}, []string{trusted.Name}
	}
	release, _ := installSidecar(home, values)
	pod := release.Schedule()

	read := func(path string) []byte { return rig.Must(os.ReadFile(pod.Localize("imgmeta", path))) }
	env := map[string]string{}
	for _, variable := range pod.Container("imgmeta").Env {
		env[variable.Name] = variable.Value
	}
	equal(t, env["AWS_ROLE_ARN"]+" "+env["AZURE_CLIENT_ID"]+" "+env["AZURE_TENANT_ID"], "arn:aws:iam::123456789012:role/imgmeta client tenant")
	var google struct {
		Audience string
		Source   struct{ File string } `json:"credential_source"`
	}
	succeeds(t, json.Unmarshal(read(env["GOOGLE_APPLICATION_CREDENTIALS"]), &google))
	equal(t, google.Audience, "//iam.googleapis.com/"+provider)
	for audience, path := range map[string]string{
		"sts.amazonaws.com":                      env["AWS_WEB_IDENTITY_TOKEN_FILE"],
		"api://AzureADTokenExchange":             env["AZURE_FEDERATED_TOKEN_FILE"],
		"https://iam.googleapis.com/" + provider: google.Source.File,
	} {
		review := authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: string(read(path)), Audiences: []string{audience}}}
		home.Must(t, "POST", "/apis/authentication.k8s.io/v1/tokenreviews", review, &review)
		equal(t, review.Status.User.Username, home.User(release.Name))
	}

	pod.StartDaemon()
	client := sidecarClient(t, pod)
	for cloud, host := range hosts {
		for namespace, want := range map[string]string{trusted.Name: cloud, other.Name: "anonymous"} {
			identity := &imgmetav1.Identity{Source: &imgmetav1.Identity_Pod{Pod: &imgmetav1.PodIdentity{Namespace: namespace}}}
			reply, err := client.API().Explain(patient(t), &imgmetav1.ExplainRequest{Image: host + "/acme/app", Identity: identity, DryRun: true})
			succeeds(t, err)
			equal(t, reply.Attempts[0].Credential.Kind, want)
		}
	}
}

func TestValkeyValuesShareAnswersAcrossAnUpgrade(t *testing.T) {
	registry := rig.StartRegistry(t)
	home, tenant := newNamespace(t), newTenant(t, registry)
	asked := podOf(tenant, registry.PushApp("team/app:v1", "/app").Reference, "pull")
	home.Secret("valkey", Map{"password": "open sesame"})
	values := Map{
		"callers": []Map{{"namespace": home.Name, "serviceAccount": "default", "namespaces": []string{"*"}}},
		"imgmeta": registry.Values(Map{
			"access":    "read",
			"valkey":    Map{"url": "redis://" + rig.StartValkey(t, "open sesame"), "passwordSecret": "valkey"},
			"extraArgs": []string{"--valkey-timeout=2s"},
		}),
		"scrapers": []Map{{"namespace": home.Name, "serviceAccount": "default"}},
	}
	release := home.Install(rig.ServiceChart, values)
	replica := func() (*rig.Process, *imgmeta.Client) {
		daemon := release.Schedule().StartDaemon()
		return daemon, serviceClient(t, release, daemon, publishedCA(release, home), tokenOf(t, home, "default"))
	}

	first, client := replica()
	succeeds(t, lookUp(t, client, asked))
	stored := regexp.MustCompile(`result="stored"\} [1-9]`)
	first.Await(t, func() error {
		if metrics := first.MetricsWith(t, home.Token("default", "imgmeta")); !stored.MatchString(metrics) {
			return fmt.Errorf("nothing is stored:\n%s", strings.TrimSpace(metrics))
		}
		return nil
	})
	release.Upgrade(values)
	registry.Kill()

	_, client = replica()
	rig.Eventually(t, func() error { return lookUp(t, client, asked) })
}

func TestARestartedContainerAnswersFromItsVolume(t *testing.T) {
	registry := rig.StartRegistry(t)
	home, tenant, rival := newNamespace(t), newTenant(t, registry), newNamespace(t)
	image := registry.PushApp("team/app:v1", "/app").Reference
	release, _ := installSidecar(home, registry.Values(Map{"access": "read", "memoryLimit": "200MiB"}))
	pod := release.Schedule()
	daemon := pod.StartDaemon()
	succeeds(t, lookUp(t, sidecarClient(t, pod), podOf(tenant, image, "pull")))
	if metrics := daemon.Metrics(t); !strings.Contains(metrics, fmt.Sprintln("imgmeta_memory_limit_bytes", 200<<20)) {
		t.Errorf("the memory limit is not the value's:\n%s", metrics)
	}
	daemon.Terminate(t)
	registry.Kill()

	pod.StartDaemon()
	client := sidecarClient(t, pod)
	rig.Eventually(t, func() error { return lookUp(t, client, podOf(tenant, image, "pull")) })
	failsWith(t, lookUp(t, client, podOf(rival, image)), imgmeta.ErrRegistryUnavailable)
}

func TestTheSidecarServesJSONOnItsSocketOnlyWhenAskedTo(t *testing.T) {
	registry := rig.StartRegistry(t)
	registry.PushApp("team/app:v1", "/app")
	tenant := newTenant(t, registry)
	release, _ := installSidecar(tenant, Map{
		"access": "read", "watchNodes": false, "json": Map{"enabled": true},
		"registries": Map{"ca": registry.CA.Cert}, "extraArgs": []string{"--allow-address=" + registry.Host},
	})
	pod := release.Schedule()
	pod.StartDaemon()

	socket := pod.Localize("webhook", "/run/imgmeta/json.sock")
	dial := func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", socket) }
	client := &http.Client{Transport: &http.Transport{DialContext: dial}}
	request := fmt.Sprintf(`{"repository": "%s/team/app", "identity": {"pod": {"namespace": %q, "pullSecrets": ["pull"]}}}`, registry.Host, tenant.Name)
	reply, err := client.Post("http://imgmeta/imgmeta.v1.ImageMetadataService/ListTags", "application/json", strings.NewReader(request))
	succeeds(t, err)
	defer reply.Body.Close()
	var listed struct{ Tags []string }
	succeeds(t, json.NewDecoder(reply.Body).Decode(&listed))
	equal(t, fmt.Sprint(reply.StatusCode, listed.Tags), "200 [v1]")

	for settings, listeners := range map[string]int{"imgmeta.json.enabled=false": 0, "imgmeta.json.enabled=true,imgmeta.json.port=8080": 2} {
		rendered, err := rig.Helm(t, nil, "template", rig.WebhookChart, "--set", settings)
		succeeds(t, err)
		equal(t, strings.Count(rendered, "--http-listen="), listeners)
		equal(t, strings.Contains(rendered, "--http-listen=127.0.0.1:8080"), listeners > 0)
	}
}
