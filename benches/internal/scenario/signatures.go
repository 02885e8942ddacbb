package scenario

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/registry"
	"imgmeta.example/rig/sigstore"
)

const signerIdentity, signerIssuer = "release@example.com", "https://issuer.example.com"

// Signatures times the verification of a keyless signature, cold beside cosign's library, and warmed
// beside a plain hit.
func Signatures(r *bench.Run, table *report.Table) {
	rounds, hitsPerRound := r.Size(20), 500
	table.Note = fmt.Sprintf("One call at a time, at %s per registry request, with keyless signatures. Each of %d cold images "+
		"of each form is in a new repository. The peer is cosign 3.0.4's library.", registryDelay, rounds)

	instance := sigstore.New()
	signer := instance.Keyless(signerIdentity, signerIssuer)
	server := r.Registry(registry.Options{Delay: registryDelay})
	dir := bench.Must(os.MkdirTemp(r.Dir, "signatures-"))
	write := func(name string, content []byte) string {
		bench.Check(os.WriteFile(filepath.Join(dir, name), content, 0o600))
		return filepath.Join(dir, name)
	}
	root := write("root.json", []byte(instance.TrustedRoot()))
	write("config.json", registry.DockerConfig(server.Host, tenant(0)))
	policy := write("policy.yaml", fmt.Appendf(nil, "trustedRoot: root.json\nrules:\n- images: ['*']\n  signers:\n  - {identity: %q, issuer: %q}\n",
		signerIdentity, signerIssuer))

	control := clusterWithTenants(r, server.Host, 1)
	bench.Check(control.Pin(r.Cores.Rest))
	plain := r.Daemon(r.Cores.Server, server.Host, control)
	verifying := r.Daemon(r.Cores.Server, server.Host, control, "--trust-policy="+policy)
	peer := startCosign(r, dir, root)
	verify := func(image *registry.Image) time.Duration {
		request := &pb.VerifyImageRequest{Image: image.Reference(server.Host), Identity: bench.Pod(tenant(0))}
		return timed(func() {
			if reply := bench.Must(verifying.Client.VerifyImage(r.Ctx, request)); reply.GetDigest() != image.Digest {
				bench.Check(fmt.Errorf("wrong answer for %s: %v", request.Image, reply))
			}
		})
	}

	for _, form := range []struct {
		name string
		sign func(*registry.Image, sigstore.Signer)
	}{{"bundle", server.PushBundle}, {"sig", server.PushSig}} {
		var ours, asCommand, told []time.Duration
		// The first round makes each side's first contact, and is not counted.
		for round := range rounds + 1 {
			fresh := func(reader string) *registry.Image {
				image := server.Push(registry.Build(fmt.Sprintf("%s/%s-%d", reader, form.name, round), "v1", 0))
				form.sign(image, signer)
				return image
			}
			ours = append(ours, verify(fresh("ours")))
			asCommand = append(asCommand, peer("any", fresh("command").Reference(server.Host)))
			told = append(told, peer(form.name, fresh("told").Reference(server.Host)))
		}
		beside := func(measure string, theirs []time.Duration) report.Row {
			row := ratioAtMost(fmt.Sprintf("Cold %s ÷ %s", form.name, measure), report.Ratio(ours[1:], theirs[1:]), 1)
			row.Measured += " (" + report.Time(report.Median(ours[1:])) + ")"
			row.Peer = report.Time(report.Median(theirs[1:]))
			return row
		}
		table.Add(beside("the peer, finding the form as `cosign verify` does", asCommand), beside("the peer, told the form", told))
	}

	image := server.Push(build(0))
	server.PushBundle(image, signer)
	warmed := newApp(server.Host, tenant(0), "warmed", image)
	bench.Check(control.AddWorkload(r.Ctx, warmed.Workload))
	bench.Check(plain.AwaitWarm(r.Ctx, 1))
	bench.Check(verifying.Await(r.Ctx, 50*time.Millisecond, func() error {
		metrics, err := verifying.Metrics()
		// One read of the image, and one of its signatures.
		if reads := metrics[`imgmeta_warm_total{result="miss"}`]; err == nil && reads < 2 {
			err = fmt.Errorf("%v of 2 reads are done", reads)
		}
		return err
	}))

	pod, config := warmed.admission(r.Templates()), newKey(server.Host, image, bench.Pod(tenant(0))).request
	before := server.Traffic()
	var plainPods, signedPods, configs, verdicts []time.Duration
	for range rounds * hitsPerRound {
		plainPods = append(plainPods, timed(func() { bench.Must(plain.Client.ResolvePod(r.Ctx, pod)) }))
		signedPods = append(signedPods, timed(func() {
			if reply := bench.Must(verifying.Client.ResolvePod(r.Ctx, pod)); !isVerified(reply.GetContainers()[0].GetVerification()) {
				bench.Check(fmt.Errorf("not verified: %v", reply))
			}
		}))
		configs = append(configs, timed(func() { bench.Must(plain.Client.GetImageConfig(r.Ctx, config)) }))
		verdicts = append(verdicts, verify(image))
	}
	requests := server.Traffic().Since(before).Requests
	table.Add(
		report.Row{Measure: "Registry requests for a warmed image", Measured: report.Count(requests), Target: report.Exactly(requests, 0)},
		timeGrowth("Warmed `ResolvePod` hit, with ÷ without a trust policy", plainPods, signedPods, noise),
		timeGrowth("Warmed `VerifyImage` hit ÷ `GetImageConfig` hit", configs, verdicts, noise),
	)
}

func isVerified(verification *pb.Verification) bool {
	return verification.GetStatus() == pb.VerificationStatus_VERIFICATION_STATUS_VERIFIED
}

// startCosign returns a function that has the peer verify an image, and says how long that took.
func startCosign(r *bench.Run, dockerConfigDir, root string) func(form, image string) time.Duration {
	command := exec.CommandContext(r.Ctx, bench.Sibling("cosign"), root, signerIdentity, signerIssuer)
	command.Env, command.Stderr = []string{"DOCKER_CONFIG=" + dockerConfigDir}, os.Stderr
	questions, answers := bench.Must(command.StdinPipe()), bufio.NewReader(bench.Must(command.StdoutPipe()))
	bench.Check(command.Start())
	r.Cleanup(func() {
		questions.Close()
		_ = command.Wait() // Each of its answers has been checked.
	})
	return func(form, image string) time.Duration {
		return timed(func() {
			bench.Must(fmt.Fprintln(questions, form, image))
			if answer := bench.Must(answers.ReadString('\n')); answer != "ok\n" {
				bench.Check(fmt.Errorf("cosign: %s", answer))
			}
		})
	}
}
