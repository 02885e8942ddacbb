package node

import "imgmeta.example/nodetests/rig"

const (
	mayHoldOlder = "NODE_MAY_HOLD_OLDER"
	neverPulled  = "NEVER_PULLED"
)

func overriding(fields rig.Object) func(*scene) {
	return func(s *scene) {
		s.pushConfig(`"config":{"Entrypoint":["/app","$(A)","$$"],"Cmd":["$(A)"],"Env":["A=image","B=1","B=2"],"WorkingDir":"/etc","User":"app"}`)
		for field, value := range fields {
			s.set(field, value)
		}
	}
}

func onLinux(entries ...rig.Entry) func(*scene) {
	return func(s *scene) {
		s.push(rig.Index(entries...))
		rig.Spec(s.pod)["nodeSelector"] = rig.Object{"kubernetes.io/os": "linux"}
	}
}

// nonRoot sets runAsNonRoot on the pod, and gives its container a security context of its own.
func nonRoot(user string, own rig.Object) func(*scene) {
	return func(s *scene) {
		s.push(marked("origin", user).Manifest())
		rig.Spec(s.pod)["securityContext"] = rig.Object{"runAsNonRoot": true}
		s.set("securityContext", own)
	}
}

// volume mounts content from a private registry of its own.
func volume(s *scene, content rig.Content) *rig.Registry {
	s.push(plain("container"))
	host := private(s.host("volumes"))
	source := rig.Object{"reference": s.pushAs(host, "team/data:1", content), "pullPolicy": "Always"}
	rig.Spec(s.pod)["volumes"] = []rig.Object{{"name": "data", "image": source}}
	s.set("volumeMounts", []rig.Object{{"name": "data", "mountPath": "/data"}})
	return host
}

var podCases = []testCase{
	{name: "the image's own words are not expanded", build: overriding(rig.Object{"env": []rig.Object{{"name": "A", "value": "pod"}}})},
	{name: "args replace Cmd", build: overriding(rig.Object{"args": []string{"$(A)", "$$(A)", "$(B)"}, "env": []rig.Object{{"name": "A", "value": "pod"}}})},
	{name: "command drops Cmd", build: overriding(rig.Object{"command": []string{"/other"}})},
	{name: "command and args", build: overriding(rig.Object{"command": []string{"/other"}, "args": []string{"a"}})},
	{name: "an entrypoint of one empty word", build: config(`"config":{"Entrypoint":[""],"Cmd":["/app"]}`)},
	{name: "a variable with no value is dropped", build: config(`"config":{"Cmd":["/app"],"Env":["A=1","A","B"]}`)},
	{name: "a container's own settings replace broken ones", build: func(s *scene) {
		s.pushConfig(`"config":{"Cmd":["\u0000"],"WorkingDir":"etc"}`)
		s.set("command", []string{"/app"})
		s.set("workingDir", "/")
	}},
	{name: "runAsNonRoot and no user", refusal: "RUNS_AS_ROOT: runs as root", build: nonRoot("", nil)},
	{name: "runAsNonRoot and the id 0 with a group", refusal: "RUNS_AS_ROOT: runs as root", build: nonRoot("0:1000", nil)},
	{name: "runAsNonRoot and a named user", refusal: "RUNS_AS_ROOT: is a name", build: nonRoot(rig.NamedUser, nil)},
	{name: "runAsNonRoot and runAsUser 0", refusal: "RUNS_AS_ROOT: runAsUser is 0", build: nonRoot("1000", rig.Object{"runAsUser": 0})},
	{name: "runAsNonRoot and an id", build: nonRoot("1000", nil)},
	{name: "a container lifts runAsNonRoot", build: nonRoot("0", rig.Object{"runAsNonRoot": false})},
	{name: "ArgsEscaped means nothing on Linux", build: config(`"config":{"Cmd":["/app","a b"],"ArgsEscaped":true}`)},
	{name: "a selector for Linux and only s390x", refusal: "PLATFORM_NOT_FOUND: linux/s390x", build: onLinux(on("linux/s390x", "s390x").Entry())},
	{name: "a selector for Linux and only Windows", refusal: "PLATFORM_NOT_FOUND: windows/amd64", build: onLinux(on("windows/amd64", "windows").Entry())},
	{name: "no selector and only s390x", refusal: "PLATFORM_NOT_FOUND: linux/s390x", build: listing(on("linux/s390x", "s390x").Entry())},
	{name: "an image volume is pulled with the pod's secrets", build: func(s *scene) {
		s.secret(volume(s, rig.NewImage("{}").Manifest()).Host, right)
	}},
	{name: "an image volume that the pod cannot pull", refusal: "CREDENTIALS_REJECTED: ", build: func(s *scene) {
		s.secret(volume(s, rig.NewImage("{}").Manifest()).Host, wrong)
	}},
	{name: "an image volume for another platform", refusal: "PLATFORM_NOT_FOUND: linux/s390x", build: func(s *scene) {
		s.secret(volume(s, rig.Index(on("linux/s390x", "data").Entry())).Host, right)
		rig.Spec(s.pod)["os"] = rig.Object{"name": "linux"}
	}},
	{name: "an artifact as an image volume", caveat: ambiguous, build: func(s *scene) {
		artifact := rig.NewImage("{}")
		artifact.ConfigType = "application/vnd.example.config.v1+json"
		artifact.Layers = nil
		manifest := artifact.Manifest()
		s.secret(volume(s, manifest).Host, right)
	}},
}

// moved leaves an older image on the node, moves the tag, and then runs the pod under policy.
func moved(policy string, then func(s *scene, older, newer rig.Content)) func(*scene) {
	return func(s *scene) {
		older, newer := marked("older", "0").Manifest(), plain("newer")
		s.earlier = rig.Pod(s.pushAs(s.origin, repository, older))
		s.set("imagePullPolicy", policy)
		s.change = func() {
			s.push(newer)
			if then != nil {
				then(s, older, newer)
			}
		}
	}
}

func pinNewer(s *scene, _, newer rig.Content) { s.pin(newer.Digest()) }

var heldCases = []testCase{
	{name: "Always runs the newer image", build: moved("Always", nil)},
	{name: "IfNotPresent runs the older image", caveat: mayHoldOlder, unknowable: true, build: moved("IfNotPresent", nil)},
	{name: "a tag is IfNotPresent by default", caveat: mayHoldOlder, unknowable: true, build: moved("", nil)},
	{name: "IfNotPresent, pinned, runs the newer image", build: moved("IfNotPresent", pinNewer)},
	{name: "IfNotPresent runs a private image with no secret", refusal: "CREDENTIALS_REJECTED: ", caveat: mayHoldOlder, unknowable: true,
		build: moved("IfNotPresent", func(s *scene, _, _ rig.Content) { private(s.origin) })},
	{name: "Never runs the older image", caveat: neverPulled, unknowable: true, build: moved("Never", nil)},
	{name: "Never, pinned, does not start", caveat: neverPulled, unknowable: true, build: moved("Never", pinNewer)},
	{name: "Never with no copy does not start", caveat: neverPulled, unknowable: true, build: func(s *scene) {
		s.push(plain("origin"))
		s.set("imagePullPolicy", "Never")
	}},
	{name: "an image ID runs the node's copy", refusal: "INVALID_REFERENCE: image ID", unknowable: true,
		build: moved("IfNotPresent", func(s *scene, older, _ rig.Content) { s.set("image", older.Children[0].Digest()) })},
}
