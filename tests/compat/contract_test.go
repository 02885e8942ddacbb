package compat

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"testing"

	"imgmeta.example/rig"
)

// release/contract.binpb is the output of `buf build --exclude-source-info` on the release.
func TestTheContractHasNoBreakingChange(t *testing.T) {
	buf := rig.Program(t, "buf")
	compatible := func(root string) error {
		output, err := exec.Command(buf, "breaking", root, "--against=release/contract.binpb").CombinedOutput()
		if err != nil {
			return fmt.Errorf("%w: %s", err, output)
		}
		return nil
	}
	holds(t, compatible(rig.Root))

	const contract = "proto/imgmeta/v1/imgmeta.proto"
	read := func(path string) string { return string(rig.Must(os.ReadFile(rig.Root + "/" + path))) }
	changed := t.TempDir()
	holds(t, os.CopyFS(changed+"/proto", os.DirFS(rig.Root+"/proto")))
	rig.Write(changed, "buf.yaml", read("buf.yaml"))
	rig.Write(changed, contract, regexp.MustCompile(`string working_dir = \d+;`).ReplaceAllString(read(contract), ""))
	breaks(t, compatible(changed), "working_dir")
}
