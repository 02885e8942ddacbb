# Shared by scripts/test-go, test-deploy and test-image, which source it from the repository's root.

PATH=${IMGMETA_TOOLS_DIR:-$PWD/.tools}/bin:$PATH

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

# Makes IMGMETA_BIN an absolute path. Unset, it names a fresh debug build.
find_daemon() {
  if [[ -z ${IMGMETA_BIN-} ]]; then
    cargo build --quiet --locked --bin imgmeta
    IMGMETA_BIN=${CARGO_TARGET_DIR:-target}/debug/imgmeta
  fi
  IMGMETA_BIN=$(realpath -e "$IMGMETA_BIN")
  export IMGMETA_BIN
}
