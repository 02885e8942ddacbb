// The program in every test image. It reports how it was started, one "NAME HEX" line a fact, to the pod's status.
// With PROBE_STAY set, it then waits to be stopped.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void report(FILE *log, const char *name, const char *value) {
  fprintf(log, "%s ", name);
  for (; *value; value++) fprintf(log, "%02x", (unsigned char)*value);
  fputc('\n', log);
}

int main(int argc, char **argv, char **env) {
  char text[4096];
  FILE *log = fopen("/dev/termination-log", "w");
  if (!log || !getcwd(text, sizeof text)) return 1;
  report(log, "dir", text);
  snprintf(text, sizeof text, "%u", getuid());
  report(log, "uid", text);
  snprintf(text, sizeof text, "%u", getgid());
  report(log, "gid", text);
  for (int i = 0; i < argc; i++) report(log, "arg", argv[i]);
  for (; *env; env++) report(log, "env", *env);
  if (fclose(log)) return 1;
  return getenv("PROBE_STAY") ? pause() : 0;
}
