package signatures

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/rig"
	"imgmeta.example/rig/daemon"
)

// tenant is a namespace of a real API server, with the site's login as the Secret "pull".
type tenant struct {
	*site
	namespace rig.Namespace
}

func newTenant(t *testing.T) tenant {
	s := newSite(t)
	n := rig.SharedCluster(t).Namespace(t, rig.Unique("shop"))
	login := string(rig.Must(os.ReadFile(s.dir + "/config.json")))
	n.Create("secrets", "pull", Map{"type": "kubernetes.io/dockerconfigjson", "stringData": Map{".dockerconfigjson": login}})
	return tenant{s, n}
}

func (s tenant) clusterFlags() []string {
	return []string{"--kubeconfig=" + s.namespace.Kubeconfig(), "--namespace=" + s.namespace.Name, "--allow-address=" + s.host}
}

func (s tenant) serve(flags ...string) *daemon.Daemon {
	return s.site.serve(append(s.clusterFlags(), flags...)...)
}

func (s tenant) deploy(name string, image rig.Image) {
	labels := Map{"app": name}
	template := Map{"metadata": Map{"labels": labels}, "spec": rig.PodSpec(image.Reference, "pull")}
	s.namespace.Create("apps/v1/deployments", name, Map{"spec": Map{"selector": Map{"matchLabels": labels}, "template": template}})
}

func pod(image, pullPolicy string) Map {
	return Map{"apiVersion": "v1", "kind": "Pod", "metadata": Map{"name": "web"}, "spec": Map{
		"imagePullSecrets": []Map{{"name": "pull"}},
		"containers":       []Map{{"name": "app", "image": image, "imagePullPolicy": pullPolicy}},
	}}
}

func (s tenant) post(d *daemon.Daemon, path string, body Map) string {
	address := rig.Must(daemon.Listener(s.t.Context(), d.Process, "http"))
	response := rig.Must(http.Post("http://"+address+path, "application/json", strings.NewReader(rig.JSON(body))))
	defer response.Body.Close()
	return string(rig.Must(io.ReadAll(response.Body)))
}

// review gives the code 0 if the pod is admitted, and 1 if not. The output is the patch, and all that is said.
func (s tenant) review(d *daemon.Daemon, webhook string, object Map) result {
	reply := s.post(d, "/"+webhook, Map{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": Map{
		"uid": "1", "operation": "CREATE", "namespace": s.namespace.Name, "object": object, "userInfo": Map{"username": "admin"},
		"kind": Map{"version": "v1", "kind": "Pod"}, "resource": Map{"version": "v1", "resource": "pods"},
	}})
	var review struct {
		Response struct {
			Allowed bool
			Patch   []byte
		}
	}
	if err := json.Unmarshal([]byte(reply), &review); err != nil {
		s.t.Fatal(reply)
	}
	if !review.Response.Allowed {
		return result{code: 1, stderr: reply}
	}
	return result{stdout: string(review.Response.Patch), stderr: reply}
}

// verifications waits until the bindings, by name, have these statuses.
func (s tenant) verifications(d *daemon.Daemon, filter *pb.BindingFilter, want string) {
	s.t.Helper()
	rig.Eventually(s.t, func() error {
		listed, err := d.Client.ListBindings(s.t.Context(), &pb.ListBindingsRequest{Filter: filter})
		var got []string
		for _, binding := range listed.GetBindings() {
			status := strings.TrimPrefix(binding.GetVerification().GetStatus().String(), "VERIFICATION_STATUS_")
			got = append(got, binding.GetWorkload().GetName()+"="+status)
		}
		if err == nil && strings.Join(got, " ") != want {
			err = fmt.Errorf("got %s, want %s", got, want)
		}
		return err
	})
}

func TestWarmingVerifiesBoundImagesAndFollowsChanges(t *testing.T) {
	t.Parallel()
	s := newTenant(t)
	signer := s.sigstore.Keyed()
	signed, unsigned, exempt := s.push("team/a:v1"), s.push("team/b:v1"), s.push("tools/c:v1")
	s.Sign(signed, signer)
	s.deploy("a", signed)
	s.deploy("b", rig.Image{Reference: unsigned.Pinned()})
	s.deploy("c", exempt)
	s.deploy("d", rig.Image{Reference: s.host + "/team/missing:v1"})
	tools := Map{"images": []string{s.host + "/tools/*"}, "namespaces": []string{"shop-*"}, "allowUnsigned": true}
	policy := "--trust-policy=" + s.policy(s.rule("team/*", signer), tools)
	d := s.serve(append(s.pushFlags(), policy, "--ttl=1h", "--negative-ttl=1h")...)
	s.verifications(d, nil, "a=VERIFIED b=UNVERIFIED c=EXEMPT d=UNKNOWN")
	s.verifications(d, &pb.BindingFilter{Unsigned: true}, "b=UNVERIFIED")

	listed := s.run(nil, rig.Daemon(t), append([]string{"images", "--unsigned", "--check", policy, "--plain-http=" + s.host}, s.clusterFlags()...)...)
	listed.exits(t, notVerified, "team/b", "NOT_SIGNED")
	equal(t, strings.Contains(listed.stdout, "team/a"), false)
	s.run(nil, rig.Daemon(t), append([]string{"images", "--unsigned", "--plain-http=" + s.host}, s.clusterFlags()...)...).exits(t, 2, "--trust-policy")

	// A warmed image needs nothing of the registry.
	s.failing.Store(new("/team/a/"))
	request := &pb.ResolvePodRequest{Namespace: s.namespace.Name, PodJson: []byte(rig.JSON(pod(signed.Reference, "IfNotPresent")))}
	resolved := rig.Must(d.Client.ResolvePod(t.Context(), request)).GetContainers()[0]
	equal(t, resolved.GetVerification().GetStatus(), pb.VerificationStatus_VERIFICATION_STATUS_VERIFIED)
	s.imgmeta("verify", signed, "--addr="+d.Address, "-n="+s.namespace.Name, "--pull-secret=pull", "-o=json").exits(t, 0, "CACHE_STATUS_HIT")
	s.failing.Store(nil)

	s.Sign(unsigned, signer)
	s.announce(d, "team/b", unsigned.AttachmentTag(""))
	s.verifications(d, nil, "a=VERIFIED b=VERIFIED c=EXEMPT d=UNKNOWN")
	s.policy(s.rule("team/*", s.sigstore.Keyed()))
	s.verifications(d, nil, "a=UNVERIFIED b=UNVERIFIED c=UNVERIFIED d=UNKNOWN")
}

func TestPodsOnAnotherDigestAreNoAllClear(t *testing.T) {
	t.Parallel()
	s := newTenant(t)
	signer, signed, older := s.sigstore.Keyed(), s.push("team/a:v1"), s.push("team/a:v0")
	s.Sign(signed, signer)
	spec := rig.PodSpec(signed.Reference, "pull")
	s.namespace.Create("pods", "web", Map{"spec": spec})
	running := rig.Get[Map](s.namespace, "pods/web")
	running["status"] = Map{"phase": "Running", "containerStatuses": []Map{{
		"name": spec.Containers[0].Name, "image": signed.Reference, "imageID": older.Repository() + "@" + older.Digest,
		"state": Map{"running": Map{}},
	}}}
	s.namespace.Must(t, "PUT", s.namespace.Path("pods/web/status"), running, nil)
	flags := []string{"images", "--unsigned", "--check", "--trust-policy=" + s.policy(s.rule("*", signer)), "--plain-http=" + s.host}
	s.run(nil, rig.Daemon(t), append(flags, s.clusterFlags()...)...).exits(t, couldNotTell, "--drifted")
}

func TestAdmissionPinsWhatItVerifiedAndRefusesTheRest(t *testing.T) {
	t.Parallel()
	const refused, tagged = 1, "IfNotPresent"
	s := newTenant(t)
	signer := s.sigstore.Keyed()
	signed, unsigned, exempt, unread := s.push("team/a:v1"), s.push("team/a:v2"), s.push("tools/c:v1"), s.push("team/a:v3")
	s.Sign(signed, signer)
	s.Sign(unread, signer)
	policy := "--trust-policy=" + s.policy(s.rule("team/*", signer), Map{"images": []string{s.host + "/tools/*"}, "allowUnsigned": true})
	d := s.serve(policy, "--http-listen=127.0.0.1:0", "--admit=signed")

	s.review(d, "mutate", pod(signed.Reference, tagged)).exits(t, 0, signed.Pinned(), "app=verified")
	s.review(d, "mutate", pod(unsigned.Reference, tagged)).exits(t, 0, "app=unverified")
	s.review(d, "admission", pod(signed.Reference, tagged)).exits(t, 0, signed.Pinned())
	s.review(d, "admission", pod(signed.Reference, "Never")).exits(t, 0, signed.Pinned())
	s.review(d, "validate", pod(signed.Pinned(), tagged)).exits(t, 0)
	s.review(d, "validate", pod(signed.Reference, tagged)).exits(t, refused, "name its digest")
	s.review(d, "validate", pod(exempt.Reference, tagged)).exits(t, 0)
	s.review(d, "mutate", pod(exempt.Reference, tagged)).exits(t, 0, "app="+exempt.Digest)
	equal(t, strings.Contains(s.review(d, "mutate", pod(exempt.Reference, "Never")).stdout, exempt.Digest), false)
	for _, webhook := range []string{"admission", "validate"} {
		s.review(d, webhook, pod(unsigned.Pinned(), tagged)).exits(t, refused, "NOT_SIGNED")
		s.review(d, webhook, pod(signed.Reference+"@"+unsigned.Digest, tagged)).exits(t, refused, "NOT_SIGNED")
		s.review(d, webhook, pod(unsigned.Reference, "Never")).exits(t, refused, "NOT_SIGNED")
		s.review(d, webhook, pod(s.host+"/team/preloaded:v1", "Never")).exits(t, refused, "IMAGE_NOT_FOUND")
		s.review(d, webhook, pod(unsigned.Digest, "Never")).exits(t, refused, "INVALID_REFERENCE")
		s.review(d, webhook, pod(s.host+"/other:v1", tagged)).exits(t, refused, "NO_TRUST_RULE")
	}
	s.review(d, "warn", pod(unsigned.Reference, tagged)).exits(t, 0, "would be refused", "NOT_SIGNED")
	equal(t, strings.Contains(s.review(d, "warn", pod(signed.Reference, tagged)).stderr, "refused"), false)
	s.review(d, "audit", pod(unsigned.Reference, tagged)).exits(t, 0)
	rig.Eventually(t, func() error { return result{stdout: d.Output()}.check(0, `"mode":"audit"`) })

	key := func(image rig.Image) string {
		return rig.JSON(Map{"image": image.Reference, "namespace": s.namespace.Name, "pullSecrets": []string{"pull"}})
	}
	for image, status := range map[rig.Image]string{signed: "_VERIFIED", unsigned: "_UNVERIFIED"} {
		reply := s.post(d, "/gatekeeper", Map{"apiVersion": "externaldata.gatekeeper.sh/v1beta1", "kind": "ProviderRequest", "request": Map{"keys": []string{key(image)}}})
		result{stdout: reply}.exits(t, 0, status)
	}

	lenient := s.serve(policy, "--http-listen=127.0.0.1:0", "--admit=signed", "--admit-on-outage=allow")
	s.failing.Store(new(""))
	s.review(d, "admission", pod(signed.Reference, tagged)).exits(t, 0, signed.Pinned())
	s.review(d, "validate", pod(signed.Pinned(), tagged)).exits(t, 0)
	s.review(d, "admission", pod(unread.Reference, tagged)).exits(t, refused, "REGISTRY_UNAVAILABLE")
	s.review(d, "admission", pod(s.host+"/tools/new:v1", tagged)).exits(t, 0)
	s.review(lenient, "admission", pod(unread.Reference, tagged)).exits(t, 0, "admitted unchecked")
}
