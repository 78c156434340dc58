#!/usr/bin/env bash
# ./run.sh PRESET [train options]   train, evaluate and write the report
# ./run.sh mpdl ARGUMENTS           any other command
# ./run.sh python ARGUMENTS         the environment's Python
# ./run.sh test [pytest options]    lint, layers, types and tests
# ./run.sh setup                    only build the environment
#
# MPDL_ACCELERATOR=cpu|cuda12|cuda13|tpu   which JAX to install; by default the one for this machine
# MPDL_PYTHON=/path/to/python              use this environment as it is, and install nothing
# MPDL_EXTRAS=s3,gs,wandb,torch,serve      install these extras too
set -euo pipefail

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")" && pwd)
venv=$root/.venv

fail() {
  echo "Error: $*" >&2
  exit 2
}

# By the PCI ids of Google's chips, as JAX finds them.
has_tpu() {
  local vendor
  for vendor in $(grep -ls 0x1ae0 "${MPDL_PCI:-/sys/bus/pci/devices}"/*/vendor); do
    grep -qsE '0x00(27|56|5e|62|63|6f|76)' "${vendor%vendor}device" && return
  done
  return 1
}

detect_accelerator() {
  if nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; then
    echo cuda12
  elif has_tpu; then
    echo tpu
  else
    echo cpu
  fi
}

new_enough() {
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

create_environment() {
  local candidate
  for candidate in python3 python3.13 python3.12 python3.11 python3.14 python; do
    if new_enough "$candidate"; then
      "$candidate" -m venv "$venv" >&2 || fail "Cannot create $venv. On Debian or Ubuntu, install python3-venv."
      return
    fi
  done
  fail "Python 3.11 or newer is needed. Install it, or name an environment in MPDL_PYTHON."
}

pip_install() {
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2 ||
    fail "The installation failed. Check the network and run this again, or name an environment in MPDL_PYTHON."
}

# XLA's compiler for NVIDIA cards (570 MB). It stays off the path, where it would make JAX look for a GPU.
install_compiler() {
  local jaxlib
  [[ $(uname -s) == Linux ]] || fail "The compiler for NVIDIA cards exists only for Linux. Run this on a Linux machine."
  jaxlib=$("$venv/bin/python" -c 'from importlib.metadata import version; print(version("jaxlib"))')
  pip_install --upgrade --target "$venv/cuda-compiler" "jax-cuda12-plugin==$jaxlib" nvidia-cuda-nvcc-cu12
}

# Each part that is installed leaves a stamp, which holds for this folder and these requirements.
install() {
  local accelerator=${MPDL_ACCELERATOR:-$(detect_accelerator)} version part missing=() packages=()
  [[ $accelerator =~ ^(cpu|cuda12|cuda13|tpu)$ ]] || fail "MPDL_ACCELERATOR must be cpu, cuda12, cuda13 or tpu."
  version=$({ echo "$root"; cat "$root/requirements.txt" "$root/pyproject.toml"; } | cksum)
  for part in core "$accelerator" ${1//,/ }; do
    [[ $part == cpu || $(cat "$venv/.installed-$part" 2>/dev/null) == "$version" ]] && continue
    missing+=("$part")
    case $part in
      core) packages+=(--editable "$root") ;;
      cuda12 | cuda13 | tpu) packages+=("jax[$part]") ;;
      test | serve | torch | s3 | gs | wandb) packages+=(--editable "${root}[$part]") ;;
      compiler) ;;
      *) fail "MPDL_EXTRAS may name test, serve, torch, s3, gs, wandb and compiler, not $part." ;;
    esac
  done
  ((${#missing[@]})) || return 0
  echo "Installing into $venv: ${missing[*]}. This takes a few minutes, once." >&2
  "$venv/bin/python" -m pip --version &>/dev/null || create_environment
  ((${#packages[@]} == 0)) || pip_install "${packages[@]}"
  [[ " ${missing[*]} " != *" compiler "* ]] || install_compiler
  for part in "${missing[@]}"; do echo "$version" >"$venv/.installed-$part"; done
}

extras=${MPDL_EXTRAS:-}
case "${1:-} ${2:-}" in
  " " | "-h "* | "--help "* | "help "*)
    sed -n '2,/^set /s/^# \{0,1\}//p' "$root/run.sh"
    echo -e "\nPresets: character, tcfc_formal, sdgc, shakespeare, shakespeare_cpu, shakespeare_chat, sample"
    exit 0
    ;;
  "test "*) extras+=,test ;;
  "mpdl serve") extras+=,serve ;;
esac
[[ $* != *s3://* ]] || extras+=,s3
[[ $* != *gs://* ]] || extras+=,gs
[[ $* != *machine.wandb=* ]] || extras+=,wandb

python=${MPDL_PYTHON:-$venv/bin/python}
if [[ -z ${MPDL_PYTHON:-} ]]; then
  install "$extras"
else
  [[ -d $python ]] && python=$python/bin/python
  "$python" -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ["jax", "flax", "typer"])))' 2>/dev/null ||
    fail "$python is not a Python with this project's libraries. Run: $python -m pip install -r $root/requirements.txt"
  python=$("$python" -c 'import sys; print(sys.executable)')
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
[[ ${MPDL_ACCELERATOR:-} == cpu ]] && export JAX_PLATFORMS=cpu

case $1 in
  setup) echo "Ready: $python" >&2 ;;
  mpdl) exec "$python" -P -m mpdl_jax "${@:2}" ;;
  python) exec "$python" "${@:2}" ;;
  test)
    cd "$root"
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    "$python" -c 'from importlinter.cli import lint_imports_command as main; main()' --no-logo
    "$python" -m mypy & # While the tests wait for their first model.
    "$python" -m pytest --numprocesses 2 --dist worksteal "${@:2}"
    wait $!
    ;;
  *) exec "$python" -P -m mpdl_jax train "$@" ;;
esac
