// Command cosign is the peer of the scenario `signatures`: cosign's library, in a process that lasts, as
// in an admission webhook. It is a module of its own, since it takes minutes to compile.
//
// Usage: cosign TRUSTED_ROOT IDENTITY ISSUER. Each line of its input is "FORM IMAGE", where FORM is
// bundle, sig or any. It answers each with "ok", or with an error. Logins come from DOCKER_CONFIG.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/sigstore/cosign/v3/pkg/cosign"
	ociremote "github.com/sigstore/cosign/v3/pkg/oci/remote"
	"github.com/sigstore/sigstore-go/pkg/root"
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: cosign TRUSTED_ROOT IDENTITY ISSUER")
	}
	trusted, err := root.NewTrustedRootFromPath(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	// One puller keeps its connections and tokens, which is the library at its best.
	puller, err := remote.NewPuller(remote.WithAuthFromKeychain(authn.DefaultKeychain))
	if err != nil {
		log.Fatal(err)
	}
	options := cosign.CheckOpts{
		TrustedMaterial:    trusted,
		Identities:         []cosign.Identity{{Subject: os.Args[2], Issuer: os.Args[3]}},
		Offline:            true,
		RegistryClientOpts: []ociremote.Option{ociremote.WithRemoteOptions(remote.Reuse(puller))},
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		form, image, _ := strings.Cut(lines.Text(), " ")
		if err := verify(context.Background(), form, image, options); err != nil {
			fmt.Printf("%q\n", err)
		} else {
			fmt.Println("ok")
		}
	}
}

func verify(ctx context.Context, form, image string, options cosign.CheckOpts) error {
	reference, err := name.ParseReference(image)
	if err != nil {
		return err
	}
	options.NewBundleFormat = form == "bundle"
	// As `cosign verify` does.
	if form == "any" {
		bundles, _, _ := cosign.GetBundles(ctx, reference, options.RegistryClientOpts)
		options.NewBundleFormat = len(bundles) > 0
	}
	if options.NewBundleFormat {
		options.ClaimVerifier = cosign.IntotoSubjectClaimVerifier
		_, _, err = cosign.VerifyImageAttestations(ctx, reference, &options)
	} else {
		options.ClaimVerifier = cosign.SimpleClaimVerifier
		_, _, err = cosign.VerifyImageSignatures(ctx, reference, &options)
	}
	return err
}
