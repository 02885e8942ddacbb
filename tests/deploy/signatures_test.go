package deploy

import (
	"fmt"
	"strings"
	"testing"

	"imgmeta.example/rig"
	"imgmeta.example/rig/sigstore"
)

func TestSignedAdmissionRefusesByDefaultWhatItCannotJudge(t *testing.T) {
	registry, instance := rig.StartRegistry(t), sigstore.New()
	signer := instance.Keyed()
	signed, unsigned := registry.PushApp("team/app:v1", "/app"), registry.PushApp("team/app:v2", "/other")
	registry.Sign(signed, signer)
	home, shop := newNamespace(t), newTenant(t, registry)
	trust := Map{
		"files":  Map{"root.json": instance.TrustedRoot(), "release.pub": signer.PublicKey()},
		"policy": Map{"trustedRoot": "root.json", "rules": []Map{{"images": []string{registry.Host + "/*"}, "signers": []Map{{"key": "release.pub"}}}}},
	}
	release := home.Install(rig.ServiceChart, Map{"imgmeta": registry.Values(Map{"trust": trust}), "admission": Map{"enabled": true, "admit": []string{"signed"}}})
	daemon := release.Schedule().StartDaemon()
	release.Forward("https", daemon.Address(t, "http"))
	label(t, shop, "imgmeta/admit", "enabled")
	isRefused := func(image rig.Image, saying string) error {
		err := shop.Do("POST", shop.Path("pods")+"?dryRun=All", podOf(shop, image.Reference, "pull"), nil)
		if err == nil || !strings.Contains(err.Error(), saying) {
			return fmt.Errorf("%s should be refused with %q, but got %v", image.Reference, saying, err)
		}
		return nil
	}
	rig.Eventually(t, func() error { return isRefused(unsigned, "NOT_SIGNED") })
	equal(t, admitted(t, podOf(shop, signed.Reference, "pull")).Containers[0].Image, signed.Pinned())

	unread := registry.PushApp("team/app:v3", "/unread")
	registry.Kill()
	equal(t, isRefused(unread, "REGISTRY_UNAVAILABLE"), nil)
	equal(t, admitted(t, podOf(shop, signed.Reference, "pull")).Containers[0].Image, signed.Pinned())
	daemon.Kill()
	equal(t, isRefused(signed, "failed calling webhook"), nil)
}
