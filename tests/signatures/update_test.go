package signatures

import "testing"

func TestAnUpdateIsTheBestTagThatIsSigned(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	ours, theirs := s.sigstore.Keyed(), s.sigstore.Keyed()
	policy := "--trust-policy=" + s.policy(s.rule("team/*", ours))
	running, signed, forged := s.push("team/web:1.0.0"), s.push("team/web:1.1.0"), s.push("team/web:1.2.0")
	s.push("team/web:1.3.0")
	choose := func() result { return s.imgmeta("tags", running, policy, "--level=minor") }

	// The image in use is unsigned too, and stays.
	equal(t, choose().stdout, "1.0.0\n")
	s.Sign(signed, ours)
	s.Sign(forged, theirs)
	chosen := choose()
	equal(t, chosen.stdout, "1.1.0\n")
	chosen.exits(t, 0, "passed over: 1.3.0", "passed over: 1.2.0")

	// An outage where signatures are kept is no reason to take an older tag.
	attachments := "sha256-" + forged.Digest[len("sha256:"):]
	s.failing.Store(&attachments)
	choose().exits(t, couldNotTell)
	s.failing.Store(nil)

	unruled := s.push("tools/shell:1.0.0")
	s.push("tools/shell:1.1.0")
	equal(t, s.imgmeta("tags", unruled, policy, "--level=minor").stdout, "1.1.0\n")
}
