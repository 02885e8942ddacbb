package node

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/http"
	"strings"

	"imgmeta.example/nodetests/rig"
)

// runningAs gives an image with this user to a pod and a container with these security contexts.
func runningAs(user string, ofPod, own rig.Object) func(*scene) {
	return func(s *scene) {
		s.push(marked("origin", user).Manifest())
		rig.Spec(s.pod)["securityContext"] = ofPod
		s.set("securityContext", own)
	}
}

var userCases = []testCase{
	{name: "the image's group is dropped", build: runningAs("1000:2000", nil, nil)},
	{name: "a named user has the group in passwd, not the image's", build: runningAs(rig.NamedUser+":2000", nil, nil)},
	{name: "an id has its group in passwd", build: runningAs(rig.NamedUID, nil, nil)},
	{name: "a group alone runs as root", build: runningAs(":2000", nil, nil)},
	{name: "an id with a sign and zeros", build: runningAs("+007", rig.Object{"runAsNonRoot": true}, nil)},
	{name: "a container's runAsGroup keeps the image's user", build: runningAs("1000:2000", nil, rig.Object{"runAsGroup": 3000})},
	{name: "the pod's runAsGroup needs the pod's runAsUser", refusal: "INVALID_REQUEST: runAsGroup",
		build: runningAs("1000", rig.Object{"runAsGroup": 3000}, rig.Object{"runAsUser": 7})},
	{name: "the pod's runAsUser replaces a name", build: runningAs("absent", rig.Object{"runAsUser": 7, "runAsNonRoot": true}, nil)},
	{name: "a container's runAsUser replaces the pod's", build: runningAs("1000", rig.Object{"runAsUser": 7}, rig.Object{"runAsUser": 0})},
	{name: "runAsUser replaces an id out of range", build: runningAs("-1", nil, rig.Object{"runAsUser": 7})},
	{name: "a container's runAsNonRoot meets the pod's runAsUser 0", refusal: "RUNS_AS_ROOT: runAsUser is 0",
		build: runningAs("1000", rig.Object{"runAsUser": 0}, rig.Object{"runAsNonRoot": true})},
}

// withArgs gives a container that has these args an image that has no entrypoint.
func withArgs(args ...string) func(*scene) {
	return func(s *scene) {
		s.pushConfig(`"config":{"Cmd":["/app"]}`)
		s.set("args", args)
	}
}

var processCases = []testCase{
	{name: "a container's relative working directory", refusal: "INVALID_REQUEST: workingDir", build: overriding(rig.Object{"workingDir": "etc"})},
	{name: "a NUL in a container's working directory", refusal: "INVALID_REQUEST: workingDir", build: overriding(rig.Object{"workingDir": "/a\x00"})},
	{name: "a NUL in a container's args", refusal: "INVALID_REQUEST: NUL", build: overriding(rig.Object{"args": []string{"a\x00b"}})},
	{name: "a NUL in a container's variable", refusal: "INVALID_REQUEST: env",
		build: overriding(rig.Object{"env": []rig.Object{{"name": "C", "value": "a\x00b"}}})},
	{name: "a command that begins with an empty word", refusal: "INVALID_REQUEST: empty word", build: overriding(rig.Object{"command": []string{"", "/app"}})},
	{name: "args that begin with an empty word, after an entrypoint", build: overriding(rig.Object{"args": []string{""}})},
	{name: "args that begin with an empty word, and no entrypoint", refusal: "INVALID_REQUEST: empty word", build: withArgs("", "/app")},
	{name: "args that name the program", build: withArgs("/other")},
	{name: "an entrypoint that begins with an empty word", refusal: "NOT_AN_IMAGE: empty word", build: config(`"config":{"Entrypoint":["","/app"]}`)},
	{name: "a Cmd of one empty word", refusal: "NOT_AN_IMAGE: empty word", build: config(`"config":{"Cmd":[""]}`)},
}

// dropped has the registry answer with status for an image that the node has run by its digest.
func dropped(policy string, status int) func(*scene) {
	return func(s *scene) {
		image := plain("dropped")
		s.earlier = rig.Pod(s.pushAs(s.origin, repository, image))
		s.pin(image.Digest())
		s.set("imagePullPolicy", policy)
		s.change = func() { s.origin.Intercept = func(*http.Request) int { return status } }
	}
}

var storeCases = []testCase{
	{name: "IfNotPresent runs a digest that the registry dropped", refusal: "IMAGE_NOT_FOUND: ", caveat: mayHoldOlder, unknowable: true,
		build: dropped("IfNotPresent", http.StatusNotFound)},
	{name: "IfNotPresent runs a digest that the registry refuses", refusal: "CREDENTIALS_REJECTED: ", caveat: mayHoldOlder, unknowable: true,
		build: dropped("IfNotPresent", http.StatusForbidden)},
	{name: "Always does not run a digest that the registry dropped", refusal: "IMAGE_NOT_FOUND: ", build: dropped("Always", http.StatusNotFound)},
	{name: "a layer that the registry lacks", refusal: "IMAGE_NOT_FOUND: layer", build: func(s *scene) {
		s.push(withoutChild(plain("torn"), 2))
		s.flags = []string{"--check-layers"}
	}},
	{name: "a layer that the mirror lacks comes from the origin", build: func(s *scene) {
		image, mirror := plain("both"), s.host("mirror")
		s.push(image)
		s.pushTo(mirror, withoutChild(image, 2))
		s.mirrors(section(mirror))
		s.flags = []string{"--check-layers"}
	}},
	{name: "an encrypted layer", caveat: "LAYERS_ENCRYPTED", unknowable: true,
		build: edited(func(i *rig.Image) { i.Layers[1].MediaType = rig.OCILayer + "+encrypted" })},
}

// failing answers the manifest requests of agent with status. An empty agent is every client.
func failing(agent string, status int) func(*http.Request) int {
	return func(request *http.Request) int {
		if strings.HasPrefix(request.UserAgent(), agent) && strings.Contains(request.URL.Path, "/manifests/") {
			return status
		}
		return 0
	}
}

func mirrorFailing(agent string, status int) func(*scene) {
	return func(s *scene) { mirrored(s).Intercept = failing(agent, status) }
}

var failingMirrorCases = []testCase{
	{name: "a mirror that is down", caveat: mirrorUnread, build: mirrorFailing("", http.StatusInternalServerError)},
	{name: "a mirror that is down only for the daemon", caveat: mirrorUnread, unknowable: true,
		build: mirrorFailing("imgmeta", http.StatusServiceUnavailable)},
	{name: "a mirror that throttles only the daemon", caveat: mirrorUnread, unknowable: true,
		build: mirrorFailing("imgmeta", http.StatusTooManyRequests)},
	{name: "a login replaces a header of the same name", build: func(s *scene) {
		private(mirrored(s, `header = { Authorization = "Bearer stale" }`))
		s.secret(s.origin.Host, right)
	}},
	{name: "a mirror that answers with a web page", caveat: mirrorUnread, unknowable: true, build: func(s *scene) {
		s.pushTo(mirrored(s), rig.Content{MediaType: "text/html", Data: []byte("<html>Sign in</html>")})
	}},
}

// zstdTwin is the image as `podman manifest push --add-compression zstd` lists it a second time.
func zstdTwin(image *rig.Image) rig.Entry {
	manifest, layer := image.Manifest(), image.Layers[1]
	// One frame of one raw block.
	frame := binary.LittleEndian.AppendUint32([]byte{0x28, 0xb5, 0x2f, 0xfd, 0xa0}, uint32(len(layer.Data)))
	frame = append(frame, binary.LittleEndian.AppendUint32(nil, uint32(len(layer.Data))<<3|1)[:3]...)
	packed := rig.Content{MediaType: rig.OCILayer + "+zstd", Data: append(frame, layer.Data...)}
	manifest.Data = bytes.Replace(manifest.Data, []byte(layer.Descriptor()), []byte(packed.Descriptor()), 1)
	manifest.Children = append(manifest.Children, packed)
	return entry(manifest, rig.Platform(image.Platform), `"annotations":{"io.github.containers.compression.zstd":"true"}`)
}

// sociIndex is the lazy-loading table that `soci convert` lists under the image's own platform.
func sociIndex(image *rig.Image) rig.Entry {
	const kind = "application/vnd.amazon.soci.index.v2+json"
	config := rig.Content{MediaType: kind, Data: []byte("{}")}
	table := rig.Content{MediaType: "application/octet-stream", Data: []byte("ztoc")}
	data := fmt.Appendf(nil, `{"schemaVersion":2,"mediaType":%q,"config":%s,"layers":[%s]}`, rig.OCIManifest, config.Descriptor(), table.Descriptor())
	return entry(rig.Content{MediaType: rig.OCIManifest, Data: data, Children: []rig.Content{config, table}}, rig.Platform(image.Platform),
		fmt.Sprintf(`"artifactType":%q,"annotations":{"com.amazon.soci.image-manifest-digest":%q}`, kind, image.Manifest().Digest()))
}

func beside(twin func(*rig.Image) rig.Entry) func(*scene) {
	return func(s *scene) {
		image := marked("image", "1000")
		s.push(rig.Index(image.Entry(), twin(image)))
	}
}

var twinCases = []testCase{
	{name: "an index with a zstd twin is ordinary", build: beside(zstdTwin)},
	{name: "an index with a SOCI entry is ordinary", build: beside(sociIndex)},
}
