package signatures

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"imgmeta.example/rig"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/sigstore"
)

// rule demands the signer's key of the repositories that match the path.
func (s *site) rule(path string, signer sigstore.Signer) Map {
	return Map{"images": []string{s.host + "/" + path}, "signers": []Map{{"key": signer.PublicKey()}}}
}

func (s *site) policy(rules ...Map) string {
	return s.file("policy.yaml", rig.JSON(Map{"trustedRoot": "root.json", "rules": rules}))
}

// becomes waits until `verify` through the daemon has this exit code.
func (s *site) becomes(d *daemon.Daemon, image rig.Image, code int, texts ...string) {
	s.t.Helper()
	rig.Eventually(s.t, func() error { return s.ask(d, "verify", image).check(code, texts...) })
}

// announce sends the event that CNCF distribution would for a push of this tag.
func (s *site) announce(d *daemon.Daemon, repository, tag string) {
	s.t.Helper()
	event := Map{"action": "push", "request": Map{"host": s.host}, "target": Map{"repository": repository, "tag": tag}}
	address := rig.Must(daemon.Listener(s.t.Context(), d.Process, "http"))
	request := rig.Must(http.NewRequest("POST", "http://"+address+"/push/distribution", strings.NewReader(rig.JSON(Map{"events": []Map{event}}))))
	request.Header.Set("Authorization", "Bearer "+pushToken)
	response := rig.Must(http.DefaultClient.Do(request))
	response.Body.Close()
	equal(s.t, response.StatusCode/100, 2)
}

const pushToken = "a-token-that-is-long-enough-for-pushes"

func (s *site) pushFlags() []string {
	return []string{"--http-listen=127.0.0.1:0", "--push-token-file=" + s.file("token", pushToken)}
}

func TestAnImageMustMeetEveryRuleThatMatchesIt(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	old, current, keyless := s.sigstore.Keyed(), s.sigstore.Keyed(), s.sigstore.Keyless(identity, issuer)
	s.file("keys/old.pub", s.sigstore.Keyed().PublicKey()+old.PublicKey())
	s.file("keys/current.pub", current.PublicKey())
	text := strings.ReplaceAll(`trustedRoot: root.json
rules:
  - name: ours
    images: [HOST/team/*]
    except: [HOST/team/sandbox]
    signers:
      - key: keys/old.pub
      - key: keys/current.pub
  - images: [HOST/team/pay/*]
    signers:
      - identityRegexp: ^.*@example\.com$
        issuer: https://issuer.example.com
    attestations: [slsaprovenance1]
  - images: [HOST/team/sandbox]
    allowUnsigned: true
  - images: [HOST/tools/*]
    namespaces: [ops-*]
    allowUnsigned: true
`, "HOST", s.host)
	policy := "--trust-policy=" + s.file("policy.yaml", "\ufeff"+strings.ReplaceAll(text, "\n", "\r\n"))
	web, pay := s.push("team/web:v1"), s.push("team/pay/api:v1")
	s.imgmeta("verify", web, policy).exits(t, notVerified, `the rule "ours"`, "none is attached")
	s.Sign(web, old)
	s.imgmeta("verify", web, policy).exits(t, 0)

	s.Sign(pay, current)
	s.imgmeta("verify", pay, policy).exits(t, notVerified, "the rule on line 9")
	s.Sign(pay, keyless)
	s.AttachBundle(pay, current, sigstore.Statement(pay.Digest, sigstore.Provenance, "{}"))
	s.imgmeta("verify", pay, policy).exits(t, notVerified, sigstore.Provenance)
	s.PutTagged(pay, ".att", keyless.Att(sigstore.Statement(pay.Digest, sigstore.Provenance, "{}")))
	s.imgmeta("verify", pay, policy).exits(t, 0, identity)

	s.imgmeta("verify", s.push("team/sandbox:v1"), policy).exits(t, 0, "Exempt")
	tool := s.push("tools/shell:v1")
	s.imgmeta("verify", tool, policy).exits(t, notVerified, "NO_TRUST_RULE")
	lenient := "--trust-policy=" + s.file("lenient.yaml", text+"unmatched: allow\n---\n")
	s.imgmeta("verify", tool, lenient).exits(t, 0, "Exempt", "no rule matches")

	// Another spelling of the host is not an image that no rule matches.
	unsigned := s.push("team/web:v2")
	alias := strings.Replace(s.host, "127.0.0.1", "LocalHost", 1)
	login := s.file("alias.json", strings.ReplaceAll(s.DockerConfig(), s.Host, alias))
	unsigned.Reference = alias + "/team/web:v2"
	s.imgmeta("verify", unsigned, lenient, "--plain-http="+alias, "--docker-config="+login).exits(t, notVerified, "NOT_SIGNED")
}

func TestABadPolicyNamesItsLine(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	const start = "rules:\n  - images: [r.test/*]\n"
	for text, says := range map[string]string{
		start + "    signer: []\n":                                             "line 3",
		start + "    signers: []\n":                                            "line 2",
		start + "    allowUnsigned: true\n    allowUnsigned: false\n":          "line 4",
		start + "    allowUnsigned: true\n    namespaces: []\n":                "line 2",
		start + "    allowUnsigned: true\n    namespaces:\n":                   "line ",
		start + "    allowUnsigned: true\n    except:\n      - r.test/a:v1\n":  "line 5: a pattern names repositories",
		start + "    signers:\n      - key: missing.pub\n":                     "line 4",
		start + "    signers:\n      - key: root.json\n":                       "line 4: the key is not",
		start + "    signers:\n      - identity: me\n":                         "line 4: a signer is",
		start + "    signers:\n      - issuer: a\n        identityRegexp: b\n": "line 5: a regular expression must",
		"trustedRoot: config.json\n" + start:                                   "line 1: the trusted root",
		"rules:\n  - images: [r.test/team/.*]\n    allowUnsigned: true\n":      "line 2: a pattern is no regular",
		start + "    signers:\n":                                               "a list",
		start + "    allowUnsigned: true\n---\n" + start:                       "several documents",
		"unmatched: permit\n" + start:                                          "line 1",
		"":                                                                     "bad.yaml",
	} {
		image := rig.Image{Reference: s.host + "/app:v1"}
		s.imgmeta("verify", image, "--trust-policy="+s.file("bad.yaml", text)).exits(t, 2, says)
	}
	s.run(nil, rig.Daemon(t), "serve", "--no-cluster", "--http-listen=127.0.0.1:0", "--admit=signed").exits(t, 2, "--trust-policy")
}

func TestAChangedKeyOrRuleShowsAndABadFileChangesNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	first, second, image := s.sigstore.Keyed(), s.sigstore.Keyed(), s.push("app:v1")
	s.Sign(image, first)
	s.file("key.pub", first.PublicKey())
	d := s.serve("--ttl=1h", "--trust-policy="+s.policy(Map{"images": []string{"*"}, "signers": []Map{{"key": "key.pub"}}}))
	s.ask(d, "verify", image).exits(t, 0)

	s.file("key.pub", second.PublicKey())
	s.becomes(d, image, notVerified, "another key")
	s.policy(s.rule("app", first))
	s.becomes(d, image, 0)
	result{stdout: rig.Must(d.Get("/metrics"))}.exits(t, 0, "imgmeta_trust_policy_reload_failing 0")

	s.file("policy.yaml", "rules:\n  - images: [\"*\"]\n    allowUnsigend: true\n")
	rig.Eventually(t, func() error { return result{stdout: d.Output()}.check(0, "cannot reload", "line 3") })
	s.ask(d, "verify", image).exits(t, 0, "Verified")
	result{stdout: rig.Must(d.Get("/metrics"))}.exits(t, 0, "imgmeta_trust_policy_reload_failing 1")
	s.ask(d, "verify", s.push("app:v2")).exits(t, notVerified)
}

func TestANewOrDeletedSignatureShowsWithinTheTTLOrWithAPushEvent(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	signer := s.sigstore.Keyed()
	policy := "--trust-policy=" + s.policy(s.rule("*", signer))
	image := s.push("app:v1")
	brief, told := s.serve(policy, "--ttl=1s"), s.serve(append(s.pushFlags(), policy, "--ttl=1h", "--negative-ttl=1h")...)
	doubting := s.serve(policy, "--ttl=1h", "--negative-ttl=1s")
	for _, d := range []*daemon.Daemon{brief, told, doubting} {
		s.ask(d, "verify", image).exits(t, notVerified)
	}
	s.Sign(image, signer)
	s.becomes(brief, image, 0)
	s.becomes(doubting, image, 0)
	s.ask(told, "verify", image).exits(t, notVerified)
	s.announce(told, "app", image.AttachmentTag(""))
	s.becomes(told, image, 0)

	// The first acts on its event again for some seconds.
	told = s.serve(append(s.pushFlags(), policy, "--ttl=1h")...)
	s.ask(told, "verify", image).exits(t, 0)
	s.PutIndex(image, image.AttachmentTag(""))
	s.becomes(brief, image, notVerified)
	s.ask(told, "verify", image).exits(t, 0)
	s.announce(told, "app", image.AttachmentTag(""))
	s.becomes(told, image, notVerified)
}

func TestAVerdictIsKeptBehindTheCallersOwnGrantAndInEachTier(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	signer := s.sigstore.Keyless(identity, issuer)
	image, unsigned := s.push("app:v1"), s.push("app:v2")
	s.Sign(image, signer)
	valkey := fmt.Sprintf("--valkey-url=redis://%s", rig.StartValkey(t, "secret"))
	key := "--cache-key-file=" + s.file("cache-key", strings.Repeat("k", 64))
	for _, tier := range [][]string{{key, "--cache-dir=" + t.TempDir()}, {key, valkey, "--valkey-password-file=" + s.file("password", "secret")}} {
		s.failing.Store(nil)
		d := s.serve(tier...)
		s.ask(d, "verify", image, s.identityFlags()...).exits(t, 0)
		s.ask(d, "verify", unsigned, s.identityFlags()...).exits(t, notVerified)
		for _, reference := range []string{image.Reference, image.Pinned()} {
			s.imgmeta("verify", rig.Image{Reference: reference}, append(s.identityFlags(), "--addr="+d.Address)...).exits(t, 4, "CREDENTIALS_REJECTED")
		}
		if err := d.Terminate(); err != nil {
			t.Fatal(err)
		}

		d = s.serve(tier...)
		before := s.requests.Load()
		s.ask(d, "verify", image, s.identityFlags()...).exits(t, 0)
		s.ask(d, "verify", image, append(s.identityFlags(), "-o=json")...).exits(t, 0, "CACHE_STATUS_HIT")
		equal(t, s.requests.Load(), before)

		s.failing.Store(new(""))
		s.ask(d, "verify", image, append(s.identityFlags(), "--max-age=0s")...).exits(t, 0, "stale")
		s.ask(d, "verify", unsigned, append(s.identityFlags(), "--max-age=0s")...).exits(t, couldNotTell)
	}
}
