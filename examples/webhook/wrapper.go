package main

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

// A variable with this prefix stands for a file's content. A real injector would ask its vault.
const secretPrefix = "secretfile:"

func install(path string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	program, err := os.ReadFile(self)
	if err != nil {
		return err
	}
	return os.WriteFile(path, program, 0o755)
}

func become(command []string) error {
	env := os.Environ()
	for i, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		if path, ok := strings.CutPrefix(value, secretPrefix); ok {
			secret, err := os.ReadFile(path)
			if err != nil {
				return fmt.Errorf("filling in %s: %w", name, err)
			}
			env[i] = name + "=" + string(secret)
		}
	}
	program, err := exec.LookPath(command[0])
	if err != nil {
		return err
	}
	return syscall.Exec(program, command, env)
}
