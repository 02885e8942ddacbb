package deploy

import (
	"fmt"
	"strings"
	"testing"

	"imgmeta.example/rig"
)

func TestTheRightToMintTokensIsGrantedOnRequestAndLimited(t *testing.T) {
	home, shop, bank, other := newNamespace(t), newNamespace(t), newNamespace(t), newNamespace(t)
	shop.Create("serviceaccounts", "web", Map{})
	release := home.Install(rig.ServiceChart, nil)
	mint := func(user string, n rig.Namespace, account string, audiences ...string) error {
		return n.DoAs(user, "POST", n.Path("serviceaccounts/"+account+"/token"), Map{"spec": Map{"audiences": audiences}}, nil)
	}
	mints := func(want ...string) {
		t.Helper()
		// The API server reads roles and policies from a cache.
		rig.Eventually(t, func() error {
			var got []string
			for _, c := range []struct {
				name      string
				n         rig.Namespace
				account   string
				audiences []string
			}{
				{"web", shop, "web", []string{"cloud"}},
				{"shop", shop, "default", []string{"cloud"}},
				{"bank", bank, "default", []string{"cloud"}},
				{"other", other, "default", []string{"cloud"}},
				{"web for the API server", shop, "web", nil},
				{"web for two audiences", shop, "web", []string{"cloud", "vault"}},
			} {
				if err := mint(home.User(release.Name), c.n, c.account, c.audiences...); err == nil {
					got = append(got, c.name)
				} else if !strings.Contains(err.Error(), "403") {
					return err
				}
			}
			if rig.JSON(got) != rig.JSON(want) {
				return fmt.Errorf("it can mint %q, want %q", got, want)
			}
			return nil
		})
	}
	grant := func(served []string, audiences []string, accounts ...Map) {
		tokens := Map{"enabled": true, "accounts": accounts, "audiences": audiences}
		release.Upgrade(Map{"imgmeta": Map{"namespaces": served, "serviceAccountTokens": tokens}})
	}
	none, cloud := []string{}, []string{"cloud"}

	mints()
	grant(none, []string{"*"}, Map{"namespace": shop.Name, "names": []string{"web"}}, Map{"namespace": bank.Name})
	mints("web", "bank", "web for the API server", "web for two audiences")
	grant([]string{shop.Name}, cloud, Map{"namespace": "*"})
	mints("web", "shop")
	grant(none, cloud, Map{"namespace": "*"})
	mints("web", "shop", "bank", "other")
	// The limit on audiences binds nobody else.
	succeeds(t, mint("", shop, "web"))

	release.Upgrade(Map{})
	mints()
}
