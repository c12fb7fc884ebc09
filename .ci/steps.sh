# What .ci/run and .ci/release share: a scratch folder, the environment, and the steps that install.
set -euo pipefail
cd "$(dirname "$0")/.."
export CI=true DO_NOT_TRACK=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export PIP_COMPILE=false # Only what is imported needs bytecode.
unset PYTHONDONTWRITEBYTECODE # Or every process that a test starts compiles its imports anew.
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT

# Runs the named functions at the same time, and prints each one's output whole.
together() {
  local failed=0 pids=() step
  for step; do
    "$step" >"$tools/$step.log" 2>&1 &
    pids+=($!)
  done
  for step; do
    wait "${pids[0]}" || { failed=1; echo "FAILED: $step"; }
    pids=("${pids[@]:1}")
    echo "== $step, done at ${SECONDS}s"
    grep -v '^WARNING: Location' "$tools/$step.log" || true
  done
  return $failed
}

test_tools() { make .venv/.installed-for-tests; }

programs() {
  if ! command -v chromium || ! /usr/bin/python3 -c 'import fasttext'; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq chromium python3-fasttext >/dev/null
  fi
  command -v weed || micromamba create --quiet --yes --prefix "$tools/conda" --channel conda-forge seaweedfs
}
