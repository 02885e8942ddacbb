package node

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"imgmeta.example/nodetests/rig"
)

const (
	ambiguous   = "AMBIGUOUS_IMAGE"
	attestation = `"annotations":{"vnd.docker.reference.type":"attestation-manifest"}`
	runsApp     = `"config":{"Entrypoint":["/app"],"User":"1000"}`
)

// rootFirst lists a root image, with these members in its entry, ahead of one that is not root.
func rootFirst(members ...string) rig.Content {
	return rig.Index(marked("first", "0").Entry(members...), marked("second", "1000").Entry())
}

func entry(content rig.Content, members ...string) rig.Entry {
	return rig.Entry{Content: content, Members: members}
}

func listing(entries ...rig.Entry) func(*scene) {
	return func(s *scene) { s.push(rig.Index(entries...)) }
}

func config(members ...string) func(*scene) {
	return func(s *scene) { s.pushConfig(members...) }
}

// edited pushes a lone image after a change to it.
func edited(change func(*rig.Image)) func(*scene) {
	return func(s *scene) {
		image := marked("edited", "1000")
		change(image)
		s.push(image.Manifest())
	}
}

func withoutChild(content rig.Content, i int) rig.Content {
	content.Children = slices.Delete(slices.Clone(content.Children), i, i+1)
	return content
}

func amd64(word string) rig.Entry { return on("linux/amd64", word).Entry() }

var indexCases = []testCase{
	{name: "an entry disguised as an attestation", caveat: ambiguous, build: func(s *scene) { s.push(rootFirst(attestation)) }},
	{name: "an entry disguised as an attestation, pinned", caveat: ambiguous, build: func(s *scene) {
		index := rootFirst(attestation)
		s.push(index)
		s.pin(index.Digest())
	}},
	{name: "an entry disguised as an artifact", caveat: ambiguous, build: func(s *scene) {
		s.push(rootFirst(`"artifactType":"application/spdx+json"`))
	}},
	{name: "a true attestation", build: listing(on("unknown/unknown", "attestation").Entry(attestation), amd64("image"))},
	{name: "the first of equal entries", caveat: ambiguous, build: func(s *scene) { s.push(rootFirst()) }},
	{name: "Docker's media types", build: func(s *scene) {
		image := marked("docker", "1000")
		image.ManifestType, image.ConfigType = rig.DockerManifest, rig.DockerConfig
		image.Layers[1].MediaType = rig.DockerLayer
		list := rig.Index(image.Entry())
		list.MediaType = rig.DockerList
		s.push(list)
	}},
	{name: "an alias of the architecture", caveat: ambiguous, build: listing(on("LINUX/x86_64/v1", "alias").Entry(), amd64("plain"))},
	{name: "a variant that is not spelled as containerd's", build: listing(on("linux/amd64/1", "odd").Entry(), amd64("plain"))},
	{name: "a higher variant is passed over", build: listing(on("linux/amd64/v3", "v3").Entry(), amd64("plain"))},
	{name: "a platform with no os", caveat: ambiguous, build: listing(on("/amd64", "no os").Entry(), amd64("plain"))},
	{name: "an empty platform matches nothing", build: listing(entry(plain("empty"), `"platform":{}`), amd64("plain"))},
	{name: "a dotted capital I is lowered to i", caveat: ambiguous, build: listing(on("l\u0130nux/amd64", "dotted").Entry(), amd64("plain"))},
	{name: "the only entry has no platform", build: listing(entry(plain("none")))},
	{name: "an entry with no platform beside another platform's", caveat: ambiguous, unknowable: true,
		build: listing(on("linux/arm64", "arm").Entry(), entry(plain("none")))},
	{name: "a platform with a slash in its architecture", build: listing(
		entry(plain("slash"), `"platform":{"os":"linux","architecture":"amd64/v1"}`), amd64("plain"))},
	{name: "an entry with no platform comes last", caveat: ambiguous, build: listing(entry(plain("none")), amd64("listed"))},
	{name: "only the first entry with no platform is judged", refusal: "PLATFORM_NOT_FOUND: linux/amd64", build: func(s *scene) {
		s.push(rig.Index(entry(on("linux/arm64", "arm").Manifest()), entry(plain("amd"))))
		rig.Spec(s.pod)["os"] = rig.Object{"name": "linux"}
	}},
	{name: "a nested index is chosen by its own entry", caveat: ambiguous, build: listing(
		entry(rig.Index(amd64("under arm64")), rig.Platform("linux/arm64")),
		entry(rig.Index(amd64("under none"))),
		entry(rig.Index(on("linux/arm64", "arm").Entry(), amd64("under amd64")), rig.Platform("linux/amd64")))},
	{name: "an image beats an earlier nested index with no platform", caveat: ambiguous, build: listing(entry(rig.Index(amd64("nested"))), amd64("direct"))},
	{name: "a nested index is not left for a later entry", refusal: "PLATFORM_NOT_FOUND: linux/amd64", build: func(s *scene) {
		s.push(rig.Index(entry(rig.Index(on("linux/arm64", "arm").Entry()), rig.Platform("linux/amd64")), amd64("later")))
		rig.Spec(s.pod)["os"] = rig.Object{"name": "linux"}
	}},
	{name: "the entry's platform counts, not the config's", build: listing(entry(on("linux/arm64", "arm").Manifest(), rig.Platform("linux/amd64")))},
	{name: "a lone manifest is taken whatever its platform", build: func(s *scene) { s.push(on("linux/s390x", "lone").Manifest()) }},
	{name: "only a 386 image", caveat: ambiguous, unknowable: true, build: listing(on("linux/386", "386").Entry())},
	{name: "a later entry for the platform is missing", caveat: ambiguous, unknowable: true, build: func(s *scene) {
		s.push(withoutChild(rootFirst(), 1))
	}},
	{name: "another platform's entry is missing", build: func(s *scene) {
		s.push(withoutChild(rig.Index(on("linux/arm64", "arm").Entry(), amd64("amd")), 0))
	}},
	{name: "another platform's entry has no digest", build: func(s *scene) {
		arm := on("linux/arm64", "arm").Entry()
		index := rig.Index(arm, amd64("amd"))
		index.Data = bytes.Replace(index.Data, []byte(arm.Content.Digest()), nil, 1)
		s.push(index)
	}},
	{name: "the platform's entry is missing", refusal: "IMAGE_NOT_FOUND: ", build: func(s *scene) {
		s.push(withoutChild(rig.Index(amd64("amd"), on("linux/arm64", "arm").Entry()), 0))
	}},
}

var jsonCases = []testCase{
	{name: "a repeated object is merged", caveat: ambiguous, build: config(runsApp, `"config":{"Cmd":["late"]}`)},
	{name: "an object repeated in another case is merged", caveat: ambiguous, build: config(runsApp, `"CONFIG":{"Cmd":["late"]}`)},
	{name: "a lone surrogate", build: config(`"config":{"Entrypoint":["/app"],"Cmd":["a\ud800b","\udc00\ud83d\ude00"]}`)},
	{name: "each invalid byte is replaced", build: config("\"config\":{\"Entrypoint\":[\"/app\",\"a\xe2\x82b\xed\xa0\x80\"]}")},
	{name: "names fold by Unicode", caveat: ambiguous, build: config(`"config":{"Entrypoint":["/app"],"U\u017fer":"1000","Wor\u212aingDir":"/etc"}`)},
	{name: "null clears a list but not a string", caveat: ambiguous, build: config(
		`"config":{"Entrypoint":["/app"],"Cmd":["gone"],"User":"1000","Cmd":null,"User":null}`, `"config":null`)},
	{name: "a null element keeps what an earlier list left", caveat: ambiguous, build: config(
		`"config":{"Cmd":["/other","a","b"],"Cmd":["/app"],"Cmd":[null,"c",null]}`)},
	{name: "repeated lists of entries are merged", caveat: ambiguous, build: func(s *scene) {
		index := rig.Index(on("linux/arm64", "first").Entry(), amd64("second"))
		s.push(index.With(`"manifests":[{"platform":{"architecture":"amd64"}},{}]`))
	}},
	{name: "a manifest's repeated config is merged", caveat: ambiguous, build: func(s *scene) {
		image := marked("first", "1000")
		late := *image
		late.Members = marked("late", "0").Members
		manifest := image.Manifest().With(fmt.Sprintf(`"Config":{"digest":%q,"size":%d}`, late.Config().Digest(), len(late.Config().Data)))
		manifest.Children = append(manifest.Children, late.Config())
		s.push(manifest)
	}},
	{name: "unknown members may hold anything", build: config(runsApp, `"x":{"x":1e999,"x":"\ud800"}`, `"x":[]`)},
	{name: "a time that only Go reads", build: config(runsApp, `"created":"2024-02-29T1:02:03,5+24:60"`)},
}

var descriptorCases = []testCase{
	{name: "the config is only in its descriptor", build: func(s *scene) {
		image := marked("inline", "1000")
		image.ConfigDescriptor = []string{rig.Inline(image.Config().Data)}
		s.push(withoutChild(image.Manifest(), 0))
	}},
	{name: "the manifest is only in its descriptor", build: func(s *scene) {
		manifest := plain("inline")
		index := rig.Index(entry(manifest, rig.Platform("linux/amd64"), rig.Inline(manifest.Data)))
		index.Children = manifest.Children
		s.push(index)
	}},
	{name: "data of another length is ignored", build: edited(func(i *rig.Image) { i.ConfigDescriptor = []string{rig.Inline([]byte("{}"))} })},
	{name: "an artifact's config type", refusal: "NOT_AN_IMAGE: application/vnd.example", build: edited(func(i *rig.Image) {
		i.ConfigType = "application/vnd.example.config.v1+json"
	})},
	{name: "an artifact's config type over layers that the node has", refusal: "NOT_AN_IMAGE: application/vnd.example", unknowable: true,
		build: func(s *scene) {
			image := marked("held", "1000")
			s.earlier = rig.Pod(s.pushAs(s.origin, "team/held:1", image.Manifest()))
			image.ConfigType, image.Members = "application/vnd.example.config.v1+json", marked("artifact", "0").Members
			s.change = func() { s.push(image.Manifest()) }
		}},
	{name: "a layer of another type is not counted", build: func(s *scene) {
		image, extra := marked("extra", "1000"), rig.Content{MediaType: "text/plain", Data: []byte("notes")}
		manifest := image.Manifest()
		manifest.Data = bytes.Replace(manifest.Data, []byte(`"layers":[`), []byte(`"layers":[`+extra.Descriptor()+","), 1)
		manifest.Children = append(manifest.Children, extra)
		s.push(manifest)
	}},
}

func servedAs(mediaType string, content rig.Content) func(*scene) {
	content.MediaType = mediaType
	return func(s *scene) { s.push(content) }
}

var unrunnableCases = []testCase{
	{name: "more diff IDs than layers", refusal: "NOT_AN_IMAGE: diff_ids", build: config(runsApp,
		`"rootfs":{"diff_ids":[null,null,"`+rig.Content{}.Digest()+`"]}`)},
	{name: "a creation time that is no time", refusal: "NOT_AN_IMAGE: created", build: config(runsApp, `"created":"yesterday"`)},
	{name: "a time in the history that is no time", refusal: "NOT_AN_IMAGE: created", build: config(runsApp, `"history":[{"created":""}]`)},
	{name: "a command that is a string", refusal: "NOT_AN_IMAGE: Cmd", build: config(`"config":{"Cmd":"/app"}`)},
	{name: "a volume that is no object", refusal: "NOT_AN_IMAGE: Volumes", build: config(`"config":{"Cmd":["/app"],"Volumes":{"/data":true}}`)},
	{name: "an index served as a manifest", refusal: "NOT_AN_IMAGE: media type", build: servedAs(rig.OCIManifest, rig.Index(amd64("amd")))},
	{name: "a manifest served as an index", refusal: "NOT_AN_IMAGE: media type", build: servedAs(rig.OCIIndex, plain("amd"))},
	{name: "a manifest served as plain JSON", caveat: ambiguous, unknowable: true, build: servedAs("application/json", plain("amd"))},
	{name: "an index listed as a manifest", refusal: "NOT_AN_IMAGE: media type", build: listing(
		entry(rig.Index(amd64("nested")), rig.Platform("linux/amd64"), `"mediaType":"`+rig.OCIManifest+`"`))},
	{name: "an entry of an unknown media type", refusal: "NOT_AN_IMAGE: media type", build: listing(
		on("linux/amd64", "first").Entry(`"mediaType":"application/json"`), amd64("second"))},
	{name: "an entry of the wrong size", refusal: "NOT_AN_IMAGE: size", build: listing(on("linux/amd64", "amd").Entry(`"size":9`))},
	{name: "an index with layers", refusal: "NOT_AN_IMAGE: both", build: func(s *scene) { s.push(rig.Index(amd64("amd")).With(`"layers":null`)) }},
	{name: "data that does not match the digest", refusal: "NOT_AN_IMAGE: data", build: edited(func(i *rig.Image) {
		i.ConfigDescriptor = []string{rig.Inline(bytes.Repeat([]byte(" "), len(i.Config().Data)))}
	})},
	{name: "an empty config type", refusal: "NOT_AN_IMAGE: media type", build: edited(func(i *rig.Image) { i.ConfigType = "" })},
	{name: "a config of type octet-stream", refusal: "NOT_AN_IMAGE: media type", build: edited(func(i *rig.Image) { i.ConfigType = "application/octet-stream" })},
	{name: "no layers", refusal: "NOT_AN_IMAGE: no layer", build: edited(func(i *rig.Image) { i.Layers = nil })},
	{name: "a relative working directory", refusal: "NOT_AN_IMAGE: working directory", build: config(`"config":{"Cmd":["/app"],"WorkingDir":"etc"}`)},
	{name: "a NUL in an argument", refusal: "NOT_AN_IMAGE: NUL", build: config(`"config":{"Cmd":["/app","a\u0000b"]}`)},
	{name: "a negative user", refusal: "NOT_AN_IMAGE: User", build: config(`"config":{"Cmd":["/app"],"User":"-1"}`)},
	{name: "JSON nested too deeply", refusal: "NOT_AN_IMAGE: nested", build: config(runsApp,
		`"x":`+strings.Repeat("[", 10000)+strings.Repeat("]", 10000))},
	{name: "a variable with no name", refusal: "NOT_AN_IMAGE: Env", build: config(`"config":{"Cmd":["/app"],"Env":["=a"]}`)},
	{name: "no command", refusal: "INVALID_REQUEST: no command", build: config(`"config":{}`)},
}
