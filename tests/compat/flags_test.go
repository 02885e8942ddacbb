package compat

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"imgmeta.example/rig"
)

func run(t *testing.T, env []string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	command := exec.CommandContext(ctx, rig.Daemon(t), args...)
	command.Env = append([]string{}, env...)
	output, err := command.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("imgmeta %s: %w: %s", strings.Join(args, " "), err, output)
	}
	return string(output), err
}

func TestEveryFlagIsAccepted(t *testing.T) {
	// What comes before -h is parsed, and then nothing is done.
	accepted := func(command, flag string) error {
		_, err := run(t, nil, command, flag, "-h")
		return err
	}
	for _, row := range rows(t, "flags.txt") {
		for _, command := range row[1:] {
			holds(t, accepted(command, row[0]))
		}
	}
	breaks(t, accepted("serve", "--never-a-flag"), "--never-a-flag")
	breaks(t, accepted("get", "--output=never-a-format"), "never-a-format")
	breaks(t, accepted("never-a-command", "--no-watch"), "never-a-command")
}

func TestEveryVariableIsRead(t *testing.T) {
	read := func(command, variable, flag string) error {
		output, _ := run(t, nil, command, "-h")
		if strings.Contains(output, "[env: "+variable+"=") {
			return nil
		}
		// serve's help leaves its variables out, so it is given a value that is neither text nor a usable
		// path. Should it not object, the missing file keeps it from starting.
		obstacle := "--static-images=absent"
		if flag == "--static-images" {
			obstacle = "--ca-file=absent"
		}
		env, complaints := []string{variable + "=/dev/null/\xff"}, []string{flag, "invalid UTF-8"}
		if flag == "--service-account-dir" {
			// This one is read only in a pod, and only if it holds a token. It lacks the CA.
			dir := filepath.Dir(rig.Write(t.TempDir(), "token", "token"))
			env, complaints = []string{variable + "=" + dir, "KUBERNETES_SERVICE_HOST=127.0.0.1", "KUBERNETES_SERVICE_PORT=1"}, []string{dir}
		}
		if command == "serve" {
			output, _ = run(t, env, command, obstacle)
			if slices.ContainsFunc(complaints, func(complaint string) bool { return strings.Contains(output, complaint) }) {
				return nil
			}
		}
		return fmt.Errorf("%s does not read %s", command, variable)
	}
	for _, row := range rows(t, "variables.txt") {
		for _, command := range row[2:] {
			holds(t, read(command, row[0], row[1]))
		}
	}
	breaks(t, read("serve", "IMGMETA_NEVER", "--ttl"), "IMGMETA_NEVER")
	breaks(t, read("get", "IMGMETA_NEVER", "--addr"), "IMGMETA_NEVER")
}
