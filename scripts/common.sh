# Shared by the scripts in this folder, which source it from the repository's root.

IMGMETA_TOOLS_DIR=$(realpath -m "${IMGMETA_TOOLS_DIR:-.tools}")
export IMGMETA_TOOLS_DIR PATH=$IMGMETA_TOOLS_DIR/bin:$PATH
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")

# skip NEED CHECK: records a check that cannot run, or fails if IMGMETA_REQUIRE_TOOLS is 1.
skip() {
  if [[ ${IMGMETA_REQUIRE_TOOLS-} == 1 ]]; then
    echo "$2 needs $1" >&2
    exit 1
  fi
  echo "skipped $2 (needs $1)" >&2
  [[ -z ${IMGMETA_SKIPPED_LOG-} ]] || echo "$2 (needs $1)" >>"$IMGMETA_SKIPPED_LOG"
}

# have PROGRAM CHECK: whether the program is there. If not, the check counts as skipped.
have() {
  type -P "$1" >/dev/null && return
  skip "$1" "$2"
  return 1
}

# install_tools [PROGRAM...]: a program that cannot be had fails only with IMGMETA_REQUIRE_TOOLS=1.
install_tools() { scripts/tools "$@" || [[ ${IMGMETA_REQUIRE_TOOLS-} != 1 ]]; }

# Makes IMGMETA_BIN an absolute path. Unset, it names a fresh debug build.
find_daemon() {
  if [[ -z ${IMGMETA_BIN-} ]]; then
    # Building an example too gives the dependencies the features of `cargo test`, so they are shared.
    cargo build --quiet --locked --bin imgmeta --example quickstart
    IMGMETA_BIN=$target/debug/imgmeta
  fi
  IMGMETA_BIN=$(realpath -e "$IMGMETA_BIN")
  export IMGMETA_BIN
}

# rust_target amd64|arm64: what a release is built for.
rust_target() { [[ $1 == amd64 ]] && echo x86_64-unknown-linux-musl || echo aarch64-unknown-linux-musl; }

# What follows is for scripts/test and release-check. A step NAME is the function step_NAME.

# begin_steps [NAME...]: chooses those of the array `steps`, or all, and arranges for the summary.
begin_steps() {
  local name
  chosen=("${@:-${steps[@]}}")
  for name in "${chosen[@]}"; do
    [[ " ${steps[*]} " == *" $name "* ]] || {
      echo "usage: $0 [STEP...]; the steps are: ${steps[*]}" >&2
      exit 2
    }
  done
  record=$(mktemp -d)
  trap 'rm -rf "$record"' EXIT
  export IMGMETA_SKIPPED_LOG=$record/skipped
  touch "$record/summary"
}

# run_steps NAME...: runs the chosen ones in turn. A failure is recorded, and the next still runs.
# Never call it as a condition: Bash would then ignore failures inside the steps.
run_steps() {
  local name began status
  for name; do
    [[ " ${chosen[*]} " == *" $name "* ]] || continue
    printf '\n== %s\n' "$name"
    began=$SECONDS
    set +e
    (
      set -e
      "step_$name"
    )
    status=$?
    set -e
    ((status == 0)) && status=ok || status=FAILED
    printf '%-14s %-6s %5d s\n' "$name" "$status" $((SECONDS - began)) | tee -a "$record/summary"
  done
}

any_failed() { grep -q ' FAILED ' "$record/summary"; }

# Prints the summary and exits. With IMGMETA_REQUIRE_TOOLS=1, a skipped check is a failure.
end_steps() {
  local status=0
  printf '\n== Summary, after %d min %d s\n' $((SECONDS / 60)) $((SECONDS % 60))
  cat "$record/summary"
  if [[ -s $IMGMETA_SKIPPED_LOG ]]; then
    printf '\nThese did not run:\n'
    sort -u "$IMGMETA_SKIPPED_LOG"
    [[ ${IMGMETA_REQUIRE_TOOLS-} != 1 ]] || status=1
  fi
  ! any_failed || status=1
  exit "$status"
}
