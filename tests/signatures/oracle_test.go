package signatures

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"slices"
	"strings"
	"testing"
	"time"

	"imgmeta.example/rig"
	"imgmeta.example/rig/sigstore"
)

// agree runs cosign and imgmeta with the same flags. Both must accept the image, or both refuse it.
func (s *site) agree(t *testing.T, image rig.Image, valid bool, env []string, flags ...string) result {
	t.Helper()
	command := "verify"
	if slices.ContainsFunc(flags, func(flag string) bool { return strings.HasPrefix(flag, "--type=") }) {
		command = "verify-attestation"
	}
	oracle := s.cosign(env, append([]string{command, "--offline", image.Reference}, flags...)...)
	if (oracle.code == 0) != valid {
		t.Errorf("cosign exits with %d: %s", oracle.code, oracle.stderr)
	}
	ours := s.run(env, rig.Daemon(t), append([]string{"verify", image.Reference, "--plain-http=" + s.host}, flags...)...)
	if valid {
		ours.exits(t, 0, image.Digest)
	} else {
		ours.exits(t, notVerified, "NOT_SIGNED")
	}
	return ours
}

// form is one way to attach what a signer says about a digest.
type form struct {
	name   string
	attach func(s *site, image rig.Image, signer sigstore.Signer, about string)
	flags  []string
}

func sbomAbout(digest string) string {
	return sigstore.Statement(digest, sigstore.SPDX, `{"name":"image"}`)
}

var forms = []form{
	{"bundle", func(s *site, image rig.Image, signer sigstore.Signer, about string) {
		s.AttachBundle(image, signer, sigstore.Statement(about, sigstore.Signature, "{}"))
	}, nil},
	{"attestation in a bundle", func(s *site, image rig.Image, signer sigstore.Signer, about string) {
		s.AttachBundle(image, signer, sbomAbout(about))
	}, []string{"--type=spdxjson"}},
	{"sig", func(s *site, image rig.Image, signer sigstore.Signer, about string) {
		s.PutTagged(image, ".sig", signer.Sig(about))
	}, nil},
	{"att", func(s *site, image rig.Image, signer sigstore.Signer, about string) {
		s.PutTagged(image, ".att", signer.Att(sbomAbout(about)))
	}, []string{"--type=spdxjson"}},
}

func TestVerdictsAgreeWithCosignForEachFormAndFault(t *testing.T) {
	s := newSite(t)
	keyless, keyed, stranger := s.sigstore.Keyless(identity, issuer), s.sigstore.Keyed(), sigstore.New()
	with := func(signer sigstore.Signer, change func(*sigstore.Signer)) sigstore.Signer {
		change(&signer)
		return signer
	}
	altered := func(s *sigstore.Signer) {
		s.Alter = func(payload string) string { return strings.Replace(payload, `:"image"`, `:"other"`, 1) }
	}
	unlogged := func(s *sigstore.Signer) { s.Log = nil }
	elsewhere := func(s *sigstore.Signer) { s.Log = stranger }
	byKey, byIdentity := s.keyFlags(keyed), s.identityFlags()
	byKeyAlone := append(s.keyFlags(keyed), "--insecure-ignore-tlog")
	matching := func(identity, issuer string) []string {
		return []string{"--certificate-identity-regexp=" + identity, "--certificate-oidc-issuer-regexp=" + issuer, "--trusted-root=" + s.root}
	}
	cases := []struct {
		name   string
		signer sigstore.Signer
		flags  []string
		// says is part of the reason for a refusal. Without one the signature is valid.
		says  string
		moved bool
	}{
		{name: "a key", signer: keyed, flags: byKey},
		{name: "a key with no log", signer: with(keyed, unlogged), flags: byKeyAlone},
		{name: "an identity", signer: keyless, flags: byIdentity},
		{name: "a workflow by patterns", signer: s.sigstore.Keyless("https://git.example.com/a/b@main", issuer), flags: matching(`^https:\/\/git\.example\.com/[\w-.]+/`, "example")},
		{name: "no SCT, as allowed", signer: keyless.WithoutSCT(), flags: append(s.identityFlags(), "--insecure-ignore-sct")},

		{name: "another key", signer: s.sigstore.Keyed(), flags: byKey, says: "another key"},
		{name: "another key with no log", signer: s.sigstore.Keyed(), flags: byKeyAlone, says: "another key"},
		{name: "a key for an identity", signer: keyed, flags: byIdentity, says: "no certificate"},
		{name: "another identity", signer: s.sigstore.Keyless(identity+".evil.test", issuer), flags: byIdentity, says: "evil.test"},
		{name: "another issuer", signer: s.sigstore.Keyless(identity, "https://evil.test"), flags: byIdentity, says: "evil.test"},
		{name: "an identity that no pattern matches", signer: keyless, flags: matching("^example", ".*"), says: identity},
		{name: "another authority", signer: with(stranger.Keyless(identity, issuer), func(it *sigstore.Signer) { it.Log = s.sigstore }), flags: byIdentity, says: "chain"},
		{name: "a borrowed certificate", signer: s.sigstore.Keyless("me@evil.test", issuer).WithCertificateOf(keyless), flags: byIdentity, says: "certificate's key"},
		{name: "an expired certificate", signer: with(keyless, func(it *sigstore.Signer) { it.At = it.At.Add(time.Hour) }), flags: byIdentity, says: "expired"},
		{name: "no SCT", signer: keyless.WithoutSCT(), flags: byIdentity, says: "certificate timestamp"},
		{name: "a key's missing log entry", signer: with(keyed, unlogged), flags: byKey, says: "transparency log"},
		{name: "an identity's missing log entry", signer: with(keyless, unlogged), flags: byIdentity, says: "transparency log"},
		{name: "an expired certificate with no log", signer: with(keyless, unlogged), flags: append(s.identityFlags(), "--insecure-ignore-tlog"), says: "time"},
		{name: "a key in another log", signer: with(keyed, elsewhere), flags: byKey, says: "unknown transparency log"},
		{name: "an identity in another log", signer: with(keyless, elsewhere), flags: byIdentity, says: "unknown transparency log"},
		{name: "a key's altered payload", signer: with(keyed, altered), flags: byKeyAlone, says: "altered"},
		{name: "an identity's altered payload", signer: with(keyless, altered), flags: byIdentity, says: "altered"},
		{name: "a key's moved signature", signer: keyed, flags: byKeyAlone, says: "another image", moved: true},
		{name: "an identity's moved signature", signer: keyless, flags: byIdentity, says: "another image", moved: true},
	}
	other := s.push("app:other")
	for _, form := range forms {
		for _, c := range cases {
			image := s.push("app:" + rig.Unique("v"))
			about := image.Digest
			if c.moved {
				about = other.Digest
			}
			form.attach(s, image, c.signer, about)
			t.Run(form.name+"/"+c.name, func(t *testing.T) {
				t.Parallel()
				ours := s.agree(t, image, c.says == "", nil, slices.Concat(c.flags, form.flags)...)
				ours.exits(t, ours.code, c.says)
			})
		}
	}
}

func TestWhatCosignItselfSignsVerifies(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	flags := []string{"--key=cosign.pub", "--insecure-ignore-tlog"}
	s.file("sbom.json", `{"bomFormat":"CycloneDX"}`)
	for _, format := range []string{"--new-bundle-format=true", "--new-bundle-format=false"} {
		signed, attested, detached := s.push("app:signed"), s.push("app:attested"), s.push("app:detached")
		s.cosignSigns(nil, "sign", signed, format)
		s.agree(t, signed, true, nil, flags...)
		s.agree(t, signed, false, nil, append(flags, "--type=cyclonedx")...)

		s.cosignSigns(nil, "attest", attested, format, "--type=cyclonedx", "--predicate=sbom.json")
		s.agree(t, attested, true, nil, append(flags, "--type=cyclonedx")...)
		s.agree(t, attested, false, nil, append(flags, "--type=spdxjson")...)
		// cosign takes any bundle for a signature, but no .att.
		s.agree(t, attested, strings.HasSuffix(format, "true"), nil, flags...)
		equal(t, s.imgmeta("sbom", attested, flags...).stdout, `{"bomFormat":"CycloneDX"}`)

		elsewhere := []string{"COSIGN_REPOSITORY=" + s.host + "/signatures"}
		s.cosignSigns(elsewhere, "sign", detached, format)
		s.agree(t, detached, false, nil, flags...)
		s.imgmeta("verify", detached, append(flags, "--signature-repository="+s.host+"/signatures")...).exits(t, 0)
		// cosign 3.0.4 writes a bundle there, and then looks for it only beside the image.
		if strings.HasSuffix(format, "false") {
			s.agree(t, detached, true, elsewhere, flags...)
			s.agree(t, signed, false, elsewhere, flags...)
		}
	}
}

func TestEachKindOfKeyThatCosignSignsWithVerifies(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	for name, key := range map[string]any{
		"rsa":  rig.Must(rsa.GenerateKey(rand.Reader, 2048)),
		"p384": rig.Must(ecdsa.GenerateKey(elliptic.P384(), rand.Reader)),
		"p521": rig.Must(ecdsa.GenerateKey(elliptic.P521(), rand.Reader)),
	} {
		private := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: rig.Must(x509.MarshalPKCS8PrivateKey(key))})
		s.cosign(nil, "import-key-pair", "--yes", "--key="+s.file(name, string(private)), "--output-key-prefix=cosign").exits(t, 0)
		for _, format := range []string{"--new-bundle-format=true", "--new-bundle-format=false"} {
			image := s.push("app:" + name)
			s.cosignSigns(nil, "sign", image, format)
			// No oracle: by default cosign hashes with SHA-256, and refuses its own signatures on the larger curves.
			s.imgmeta("verify", image, "--key=cosign.pub", "--insecure-ignore-tlog").exits(t, 0)
		}
	}
}

func TestOneGoodSignatureAmongBadOnesIsEnough(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.hasAPI.Store(true)
	good, bad := s.sigstore.Keyed(), s.sigstore.Keyed()
	bundled, tagged := s.push("app:bundled"), s.push("app:tagged")
	s.Sign(bundled, bad)
	s.Sign(bundled, good)
	s.Attach(bundled, sigstore.BundleType, nil, sigstore.Layer{MediaType: sigstore.BundleType, Content: "garbage"})
	s.PutTagged(tagged, ".sig", bad.Sig(tagged.Digest), good.Sig(tagged.Digest), good.Sig(bundled.Digest))
	s.agree(t, bundled, true, nil, s.keyFlags(good)...)
	s.agree(t, tagged, true, nil, s.keyFlags(good)...)
}

func TestAnUnsignedIndexPassesOnlyIfEachPlatformIsSigned(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	signer, image := s.sigstore.Keyed(), s.push("app:v1")
	flags := s.keyFlags(signer)
	amd64, arm64 := s.Platform(image, "amd64"), s.Platform(image, "arm64")
	s.Sign(amd64, signer)
	s.imgmeta("verify", image, flags...).exits(t, notVerified, "linux/arm64")
	s.imgmeta("verify", image, append(flags, "--platform=linux/amd64")...).exits(t, 0, amd64.Pinned())
	s.imgmeta("verify", image, append(flags, "--platform=linux/arm64")...).exits(t, notVerified)
	s.imgmeta("verify", image, append(flags, "--platform=linux/s390x")...).exits(t, notFound, "PLATFORM_NOT_FOUND")
	s.imgmeta("verify", image, append(flags, "-o=json")...).exits(t, notVerified, "VERIFICATION_STATUS_UNVERIFIED")

	s.PutTagged(arm64, ".sig", signer.Sig(arm64.Digest))
	s.imgmeta("verify", image, flags...).exits(t, 0, amd64.Digest, arm64.Digest)

	// A stranger's index, with an image of their own for newer processors.
	own := s.Entries(image, s.push("app:own").Digest)[0]
	own["platform"] = Map{"os": "linux", "architecture": "amd64", "variant": "v2"}
	mixed := s.PutIndex(image, "mixed", append(s.Entries(image, image.Digest), own)...)
	s.imgmeta("verify", mixed, flags...).exits(t, notVerified)
	s.imgmeta("verify", mixed, append(flags, "--platform=linux/amd64")...).exits(t, notVerified)
	s.imgmeta("verify", s.PutIndex(image, "empty"), flags...).exits(t, notVerified)
}

func TestAnOutageAtAnyStepIsNeverUnsigned(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	signer, image := s.sigstore.Keyed(), s.push("app:v1")
	s.Sign(image, signer)
	bundle := s.Entries(image, image.AttachmentTag(""))[0]["digest"].(string)
	for _, step := range []string{"/manifests/v1", "/referrers/", "/manifests/sha256-", bundle, "/blobs/"} {
		s.failing.Store(&step)
		s.imgmeta("verify", image, s.keyFlags(signer)...).exits(t, couldNotTell, "REGISTRY_UNAVAILABLE")
	}
}

func TestASecondLookThatFailsIsNeverUnsigned(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	image := s.push("app:v1")
	d := s.serve("--ttl=1h", "--negative-ttl=1s", "--trust-policy="+s.policy(s.rule("*", s.sigstore.Keyed())))
	s.ask(d, "verify", image).exits(t, notVerified)
	s.failing.Store(new("/app/"))
	s.becomes(d, image, couldNotTell)
}

func TestATagWhoseManifestIsNotServedIsNeverUnsigned(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	image := s.push("app:v1")
	s.emptiesSig.Store(true)
	s.imgmeta("verify", image, s.keyFlags(s.sigstore.Keyed())...).exits(t, 1, "NOT_AN_IMAGE")
}

func TestBadFlagsAreUsageErrorsAndKeysAreReadAsSaved(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	signer, image := s.sigstore.Keyed(), s.push("app:v1")
	block := func(kind string) string { return "-----BEGIN " + kind + "-----\nAAAA\n-----END " + kind + "-----\n" }
	for says, flags := range map[string][]string{
		"--trust-policy":          nil,
		"private key":             {"--key=" + s.file("private", block("ENCRYPTED SIGSTORE PRIVATE KEY"))},
		"several PEM blocks":      {"--key=" + s.file("two", signer.PublicKey()+signer.PublicKey())},
		"cannot be used":          {"--key=" + s.file("broken", block("PUBLIC KEY"))},
		"certificate-oidc-issuer": {"--certificate-identity=" + identity},
		"regular expression":      {"--certificate-identity-regexp=(", "--certificate-oidc-issuer=" + issuer},
		"trusted root":            {s.keyFlags(signer)[0], "--trusted-root=config.json"},
		"spdxjson":                {s.keyFlags(signer)[0], "--type=spdz"},
	} {
		s.imgmeta("verify", image, flags...).exits(t, 2, says)
	}
	s.Sign(image, signer)
	onWindows := func(text string) string { return "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") }
	key, root := s.file("key", onWindows(signer.PublicKey())), s.file("root", onWindows(s.sigstore.TrustedRoot()))
	s.imgmeta("verify", image, "--key="+key, "--trusted-root="+root).exits(t, 0)
	// The public instance's root is compiled in, and knows nothing of this log.
	s.imgmeta("verify", image, "--key="+key).exits(t, notVerified, "unknown transparency log")
}
