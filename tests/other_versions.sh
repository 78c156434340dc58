#!/usr/bin/env bash
# Runs the core tests under other library versions, in a throwaway environment.
#   tests/other_versions.sh colab|newest PYTHON [pytest options]     PYTHON must be 3.12 or newer
set -euo pipefail
cd "$(dirname "$0")/.."
case ${1:-} in
  colab) versions=(jax==0.7.2 flax==0.11.2 orbax-checkpoint==0.12.4 optax==0.2.8 numpy==2.1.3 'transformers==5.15.*') ;;
  newest) versions=(jax) ;;
  *) sed -n '2,3s/^# //p' "$0" && exit 2 ;;
esac
environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT
"$2" -m venv "$environment"
"$environment/bin/pip" install --quiet uv
"$environment/bin/uv" pip install --quiet --python "$environment" -r requirements.txt "${versions[@]}" pytest hypothesis nltk
"$environment/bin/uv" pip list --quiet --python "$environment" | grep -E '^(jax|flax|orbax-checkpoint|optax|numpy|transformers) '
"$environment/bin/python" -m pytest --quiet tests/model tests/training/test_step.py tests/use/test_generation.py \
  tests/training/test_devices.py tests/evaluation/test_scores.py tests/faults/test_stored_format.py "${@:3}"
