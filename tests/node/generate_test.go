package node

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"

	"imgmeta.example/nodetests/rig"
)

// A generator builds one scene from a seed. It keeps to what shows without reading a layer.
type generator struct {
	*scene
	random *rand.Rand
	images int
}

func generate(seed int) testCase {
	return testCase{name: fmt.Sprintf("seed %04d", seed), build: func(s *scene) {
		g := &generator{scene: s, random: rand.New(rand.NewPCG(uint64(seed), 0))}
		g.note("to repeat: scripts/node/test -seed %d -generated 1 -test.run //seed", seed)
		content := g.top()
		g.push(content)
		if g.oneIn(2) {
			g.access(content)
		}
		g.container(content)
	}}
}

func (g *generator) oneIn(n int) bool { return g.random.IntN(n) == 0 }

func pick[T any](g *generator, choices ...T) T { return choices[g.random.IntN(len(choices))] }

func (g *generator) note(format string, values ...any) {
	g.notes = append(g.notes, fmt.Sprintf(format, values...))
}

// some picks up to most members. One in eight is from those that a node is likely to refuse.
func (g *generator) some(most int, usual, harmful []string) (members []string) {
	for range g.random.IntN(most + 1) {
		if g.oneIn(8) {
			members = append(members, pick(g, harmful...))
		} else {
			members = append(members, pick(g, usual...))
		}
	}
	return members
}

var (
	runtimeMembers = []string{
		`"User":"0"`, `"user":"2000"`, `"USER":"app"`, `"User":"3000:4000"`, `"User":"root"`, `"User":"0:7"`, `"User":"app:7"`, `"User":null`, `"User":""`, `"U\u017fer":"5000"`,
		`"Cmd":["a","b c"]`, `"cmd":["$(A)","$$"]`, `"Cmd":[]`, `"Cmd":null`, `"Cmd":[null,"x",null]`, `"Cmd":[""]`,
		`"Cmd":["\ud800","\ud83d\ude00\udc00","\u00e9\/\n"]`, "\"Cmd\":[\"\xff\xf0\x9f\"]", `"\u0043md":["escaped"]`,
		`"Entrypoint":["/other"]`, `"entrypoint":[null,"second"]`, `"ENTRYPOINT":["/other","x","y"]`,
		`"Env":["A=1","B=2"]`, `"env":["A=1","A=2=3"]`, `"Env":null`, `"Env":[]`, `"Env":["C="]`,
		`"WorkingDir":"/etc"`, `"workingdir":"/new/../dir/"`, `"Wor\u212aingDir":"/k"`, `"WorkingDir":null`,
		`"Labels":{"a":"b","a":null}`, `"Labels":null`, `"ExposedPorts":{"80/tcp":{"x":1},"81":null}`, `"StopSignal":"SIGINT"`,
		`"ArgsEscaped":true`, `"ArgsEscaped":null`, `"Healthcheck":{"Test":7}`, `"User ":"9"`,
	}
	harmfulRuntimeMembers = []string{
		`"User":0`, `"Cmd":"a"`, `"Cmd":[1]`, `"Cmd":["\u0000"]`, `"Env":["A"]`, `"Env":[null]`, `"Env":["=x"]`, `"Env":["A=\u0000"]`, `"Env":{}`,
		`"WorkingDir":"etc"`, `"Labels":{"a":1}`, `"Labels":[]`, `"ExposedPorts":{"80":[]}`, `"Volumes":["/data"]`,
		`"ArgsEscaped":"true"`, `"StopSignal":9`, `"Cmd":["\x"]`, "\"Cmd\":[\"\t\"]", `"x":01`, `"User":"1:2:3"`, `"User":"-1"`, `"Entrypoint":["","x"]`,
	}
	fileMembers = []string{
		`"created":"2024-01-02T03:04:05.678Z"`, `"created":"0001-01-01T00:00:00+01:00"`, `"created":null`, `"Created":"2024-01-02T3:04:05Z"`,
		`"author":"a"`, `"history":[{"created":"2020-02-29T00:00:00-08:00","empty_layer":true},null]`, `"history":null`,
		`"config":null`, `"config":{}`, `"rootfs":null`, `"rootfs":{"type":""}`, `"rootfs":{"diff_ids":[null,null]}`, `"rootfs":{"type":"other"}`,
		`"os.version":"1"`, `"os.features":["a"]`, `"Architecture":"arm64"`, `"architecture":""`, `"OS":null`, `"variant":"v3"`,
		`"container_config":{"User":7}`, `"x":[[{"y":-1.5E+3}]]`,
	}
	harmfulFileMembers = []string{
		`"created":""`, `"created":"2023-02-29T00:00:00Z"`, `"created":"2024-01-02 03:04:05Z"`, `"created":"2024-01-02t03:04:05z"`,
		`"created":"2024-01-02T03:04:60Z"`, `"created":"2024-01-02T03:04:05"`, `"created":"2024-01-02T03:04:05\u005a"`, `"created":0`,
		`"author":[]`, `"history":{}`, `"history":[{"empty_layer":1}]`, `"config":[]`, `"os.features":"a"`, `"os":1`,
		`"rootfs":{"diff_ids":[null]}`, `"rootfs":{"diff_ids":[]}`, `"rootfs":{"diff_ids":[null,"x"]}`, `"rootfs":{"type":1}`,
	}
	documentMembers = []string{
		`"annotations":{"a":"\ud800","a":null}`, `"annotations":null`, `"artifactType":"application/x"`, `"schemaVersion":-7`,
		`"SchemaVersion":null`, `"mediaType":""`, `"mediaType":"application/x"`, `"subject":null`, `"subject":{"size":1}`, `"x":{"config":1}`,
	}
	harmfulDocumentMembers = []string{
		`"schemaVersion":2.0`, `"schemaVersion":"2"`, `"annotations":{"a":1}`, `"subject":[]`, `"fsLayers":null`, `"manifests":null`,
		`"layers":null`, `"config":null`, `"MediaType":"` + rig.DockerList + `"`, `"mediaType":"` + rig.DockerManifest + `"`, `"artifactType":1`,
	}
	descriptorMembers = []string{
		attestation, `"artifactType":"application/spdx+json"`, `"artifactType":"` + rig.OCIConfig + `"`, `"annotations":null`, `"urls":[]`,
		`"data":""`, `"data":"e3\n0="`, `"data":[1,2,null]`, `"data":null`, `"Size":null`, `"digest":null`, `"platform":null`,
	}
	harmfulDescriptorMembers = []string{
		`"size":0`, `"size":-1`, `"size":7`, `"size":99999`, `"size":1e3`, `"data":"e30"`, `"data":[256]`, `"digest":"sha256:0"`, `"urls":"x"`,
		`"mediaType":""`, `"mediaType":"` + rig.OCIIndex + `"`, `"mediaType":"` + rig.DockerManifest + `"`, `"platform":"linux"`, `"platform":{"os":7}`,
	}
	platforms = []string{
		"linux/amd64", "linux/amd64", "linux/amd64", "linux/amd64", "linux/amd64", "linux/arm64", "linux/arm64/v8", "linux/386", "windows/amd64",
		"unknown/unknown", "linux/amd64/v1", "linux/amd64/v2", "linux/amd64/1", "Linux/X86_64", "linux/x86-64", "/amd64", "linux/", "linux/amd64 ",
	}
)

func (g *generator) image(platform string) rig.Content {
	g.images++
	runtime := append([]string{fmt.Sprintf(`"Entrypoint":["/app","image %d"],"User":"1000"`, g.images)},
		g.some(3, runtimeMembers, harmfulRuntimeMembers)...)
	image := rig.NewImage("{" + strings.Join(runtime, ",") + "}")
	image.Platform = platform
	if g.oneIn(5) {
		late := strings.Join(g.some(2, runtimeMembers, harmfulRuntimeMembers), ",")
		image.Members = append(image.Members, fmt.Sprintf(`%q:{%s}`, pick(g, "config", "Config"), late))
	}
	image.Members = append(image.Members, g.some(1, fileMembers, harmfulFileMembers)...)
	if g.oneIn(4) {
		image.ManifestType, image.ConfigType = rig.DockerManifest, rig.DockerConfig
	}
	if g.oneIn(40) {
		image.ConfigType = pick(g, "", "application/octet-stream", "application/vnd.oci.empty.v1+json")
	}
	var keepsBlob bool
	image.ConfigDescriptor, keepsBlob = g.descriptor(image.Config())
	if g.oneIn(4) {
		image.ManifestMembers = g.some(2, documentMembers, harmfulDocumentMembers)
	}
	g.note("image %d: %s %q; config of type %q, kept %v, %.80q; manifest %q",
		g.images, platform, image.Members, image.ConfigType, keepsBlob, image.ConfigDescriptor, image.ManifestMembers)
	if !keepsBlob {
		return withoutChild(image.Manifest(), 0)
	}
	return image.Manifest()
}

// descriptor picks further members for content's descriptor, and whether the registry has the content too.
func (g *generator) descriptor(content rig.Content) (members []string, isStored bool) {
	switch g.random.IntN(40) {
	case 0, 1:
		return []string{rig.Inline(content.Data)}, g.oneIn(2)
	case 2:
		return []string{rig.Inline(bytes.ToUpper(content.Data))}, true
	case 3:
		return nil, false
	case 4, 5, 6, 7, 8, 9, 10, 11, 12, 13:
		return g.some(2, descriptorMembers, harmfulDescriptorMembers), true
	}
	return nil, true
}

func (g *generator) index(depth int) rig.Content {
	var entries []rig.Entry
	var stored []rig.Content
	for i := range 1 + g.random.IntN(4) {
		platform := pick(g, platforms...)
		var content rig.Content
		switch {
		case depth < 3 && g.oneIn(7):
			content = g.index(depth + 1)
		case g.oneIn(8):
			content = g.image(pick(g, platforms...))
		default:
			content = g.image(platform)
		}
		members, isStored := g.descriptor(content)
		if !g.oneIn(7) {
			members = append([]string{rig.Platform(platform)}, members...)
		}
		entries = append(entries, entry(content, members...))
		if stored = append(stored, content.Children...); isStored {
			stored = append(stored, content)
		}
		g.note("depth %d, entry %d: the %s above, kept %v, %.80q", depth, i, content.MediaType, isStored, members)
	}
	index := rig.Index(entries...)
	index.Children, index.MediaType = stored, pick(g, rig.OCIIndex, rig.DockerList)
	if members := g.some(1, documentMembers, harmfulDocumentMembers); len(members) > 0 {
		g.note("depth %d: index %q", depth, members)
		return index.With(members...)
	}
	return index
}

func (g *generator) top() (content rig.Content) {
	if g.oneIn(3) {
		content = g.image(pick(g, platforms...))
	} else {
		content = g.index(1)
	}
	if g.oneIn(20) {
		content.MediaType = pick(g, rig.OCIIndex, rig.OCIManifest, "text/plain", "application/json", content.MediaType+"; charset=utf-8")
		g.note("served as %s", content.MediaType)
	}
	return content
}

func (g *generator) guard(name string) *rig.Registry {
	host, how := g.host(name), pick(g, "open", "open", "basic", "tokens", "tokens", "anonymous tokens", "tokens by GET", "tokens by POST")
	switch how {
	case "basic":
		host.Login = right
	case "tokens":
		private(host)
	case "anonymous tokens":
		host.Tokens = g.host(name + " tokens")
	case "tokens by GET":
		private(host).Intercept = refuseTokenMethod(http.MethodPost, pick(g, 400, 401, 404, 405))
	case "tokens by POST":
		private(host).Intercept = refuseTokenMethod(http.MethodGet, http.StatusMethodNotAllowed)
	}
	g.note("%s: %s", name, how)
	return host
}

// access puts logins and mirrors between the pod and its image.
func (g *generator) access(content rig.Content) {
	origin := g.guard("origin").Host
	keys := []string{origin, origin, "https://" + origin + "/v1/", "http://" + origin + "/v2/team", origin + "/team/app", origin + "/te",
		origin + "/team/app/", origin + "/other", "127.0.0.1", strings.Replace(origin, "127", "*", 1)}
	var sections []string
	for i := range g.random.IntN(3) {
		mirror := g.guard(fmt.Sprint("mirror ", i))
		holds := pick(g, "the same", "the same", "another", "nothing")
		switch holds {
		case "the same":
			g.pushTo(mirror, content)
		case "another":
			g.pushTo(mirror, plain(fmt.Sprint("mirror ", i)))
		}
		line := pick(g, "", "", `capabilities = ["pull", "resolve"]`, `capabilities = ["pull"]`, `capabilities = ["resolve"]`, `header = { X-Team = "blue" }`)
		g.note("  holds %s; %s", holds, line)
		if g.oneIn(3) {
			g.fail(fmt.Sprint("mirror ", i), mirror)
		}
		sections, keys = append(sections, section(mirror, line)), append(keys, mirror.Host)
	}
	if len(sections) > 0 {
		g.mirrors(sections...)
	}
	for range g.random.IntN(4) {
		key, login := pick(g, keys...), pick(g, right, right, right, wrong, other)
		secret, auth := g.secret(key, login), base64.StdEncoding.EncodeToString([]byte(login))
		form := pick(g, "fields", "auth", "legacy", "opaque", "fields")
		switch form {
		case "auth":
			secret["data"] = rig.Object{".dockerconfigjson": fmt.Appendf(nil, `{"Auths":{%q:{"username":"unused","AUTH":%q}}}`, key, auth)}
		case "legacy":
			secret["type"], secret["data"] = "kubernetes.io/dockercfg", rig.Object{".dockercfg": fmt.Appendf(nil, `{%q:{"auth":%q}}`, key, auth)}
		case "opaque":
			secret["type"] = "Opaque"
		}
		g.note("secret: %s for %s, as %s", login, strings.Replace(key, origin, "origin", 1), form)
	}
}

// fail makes a mirror fail for everyone, or only for the daemon.
func (g *generator) fail(name string, mirror *rig.Registry) {
	agent, status := pick(g, "", "", "imgmeta"), pick(g, 400, 403, 429, 500, 502, 503)
	g.hidesMirror = g.hidesMirror || agent != ""
	if agent == "" {
		g.failingMirrors = append(g.failingMirrors, name)
	}
	before, fails := mirror.Intercept, failing(agent, status)
	mirror.Intercept = func(request *http.Request) int {
		if before == nil {
			return fails(request)
		}
		return cmp.Or(fails(request), before(request))
	}
	g.note("  answers %q with %d", agent, status)
}

func (g *generator) securityContext() rig.Object {
	context := rig.Object{}
	if g.oneIn(3) {
		context["runAsUser"] = pick(g, 0, 7, 1234)
	}
	if g.oneIn(2) {
		context["runAsNonRoot"] = !g.oneIn(3)
	}
	if g.oneIn(4) {
		context["runAsGroup"] = pick(g, 0, 3000)
	}
	return context
}

func (g *generator) container(content rig.Content) {
	if g.oneIn(6) {
		g.pin(content.Digest())
	}
	if g.oneIn(8) {
		g.set("command", []string{"/other", "$(A)"})
	}
	if g.oneIn(6) {
		g.set("args", []string{"$(A)", "$$(A)"})
	}
	if g.oneIn(4) {
		g.set("env", []rig.Object{{"name": "A", "value": "pod"}})
	}
	if g.oneIn(2) {
		rig.Spec(g.pod)["nodeSelector"] = rig.Object{"kubernetes.io/os": "linux"}
	}
	if g.oneIn(2) {
		rig.Spec(g.pod)["securityContext"] = g.securityContext()
	}
	if g.oneIn(3) {
		g.set("securityContext", g.securityContext())
	}
	if g.oneIn(8) {
		g.set("workingDir", pick(g, "/etc", "/own", "own"))
	}
	g.note("pod: %v", rig.Spec(g.pod))
}
