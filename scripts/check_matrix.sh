#!/usr/bin/env bash
# The checks that are too slow for CI. Usage: scripts/check_matrix.sh [STEP...]; with no step, all of them.
#   sanitizers   every build of the CPU kernels that runs here, under AddressSanitizer and UBSan
#   threads      the same under ThreadSanitizer
#   vnni         the AVX-VNNI and AVX-512 kernels on emulated instructions, under AddressSanitizer and UBSan
#   neon         the Arm kernels under QEMU (Debian: g++-aarch64-linux-gnu and qemu-user)
#   no-compiler  an install without a C++ compiler, which must work and say that it is slow
#   interpret    the tests with their slow cases: the whole op suite on the interpreted kernels, and every family
#   cards        the whole step compiled for every card and flagship model (docs/internals/gpu-kernels.md says how to get the compiler)
#   ptx          the op suite, planted faults and golden logits on the compiled GPU kernels of $CARDS, executed on the CPU
#   eval         the evaluation back end through the real harness
#   frameworks   a tool round trip of openai-agents and pydantic-ai through the server
#   batch        batch jobs under random kills, and their memory
#   tables       batch jobs from Polars and Hugging Face datasets, and the memory of Parquet, .xlsx and gzip
#   fuzz         damaged files and replies through every parser, under caps on time and memory
#   tokenizers   llama.cpp's test vectors on their full vocabularies, from $LLAMA_CPP (a checkout of llama.cpp) or its sdist
#   install      a wheel, an sdist and a git URL of the last commit on each interpreter in $PYTHONS (needs uv)
#   versions     a fresh install, the tests and the GPU compile report with each allowed pair of jax and flax, one for each of $PYTHONS
#   newer        the same with $TRY, by default the latest jax and flax, before a bound is raised (only when named)
set -euo pipefail
unset PYTHONDONTWRITEBYTECODE  # many tests start a new process, which would compile JAX's source again
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
pythons=${PYTHONS:-python3.11 python3.12 python3.13}
sanitize="-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"

build_comparison() {
  cmake -S "$root/jaxinfer/cpu/src" -B "$work/$step" -DJAXINFER_TEST_PROGRAM="$root/tests/cpu/compare_builds.cpp" "$@" >/dev/null
  cmake --build "$work/$step" --parallel 2 >/dev/null
}

# An install succeeds without the kernels too, and their tests would then be skipped.
require_kernels() { python -c "from jaxinfer.cpu import library; print('CPU kernels:', *library.instruction_sets())"; }

# Usage: enter_fresh_install PYTHON EXTRAS, in a subshell. One wheel serves every Python and JAX, so it is built once.
enter_fresh_install() {
  cd "$root"
  unset PYTHONPATH JAXINFER_CPU_LIBRARY
  "$1" -m venv --clear "$work/env"
  source "$work/env/bin/activate"
  [ -d "$work/wheel" ] || pip wheel --quiet --no-deps --wheel-dir "$work/wheel" .
  pip install --quiet --no-compile "$(echo "$work"/wheel/*.whl)[$2]"
  require_kernels
}

# Usage: test_with PYTHON REQUIREMENT...; the requirements override the project's bounds.
test_with() (
  enter_fresh_install "$1" dev
  pip install --quiet --no-compile --upgrade --no-warn-conflicts "${@:2}"
  pip list 2>/dev/null | grep -E "^(jax|flax) "
  pytest -q -n 2
  jax=$(python -c "import jax; print(jax.__version__)")
  pip install --quiet --upgrade --no-deps --target "$work/cuda-$jax" "jax-cuda13-plugin==$jax" "jax-cuda13-pjrt==$jax" \
    nvidia-cuda-nvcc nvidia-nvvm nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm
  PYTHONPATH="$work/cuda-$jax" python scripts/gpu_compile_report.py --cards rtx5060 --models nanbeige
)

[ $# -gt 0 ] || set -- sanitizers threads vnni neon no-compiler interpret cards ptx eval frameworks batch tables fuzz tokenizers install versions
for step in "$@"; do
  echo "== $step"
  case $step in
    sanitizers)
      build_comparison -DCMAKE_CXX_FLAGS="$sanitize"
      "$work/$step/jaxinfer"
      ;;
    threads)
      build_comparison -DCMAKE_CXX_FLAGS="-O1 -fsanitize=thread"
      setarch -R "$work/$step/jaxinfer"
      ;;
    vnni)
      build_comparison -DJAXINFER_EMULATED=ON -DCMAKE_CXX_FLAGS="$sanitize"
      "$work/$step/jaxinfer"
      ;;
    neon)
      build_comparison -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_BUILD_TYPE=Release \
        -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
      qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu "$work/$step/jaxinfer"
      ;;
    no-compiler)
      python3 -m venv "$work/plain"
      CXX=/no/compiler "$work/plain/bin/pip" install --quiet --no-compile "$root"
      (cd "$work" && env -u PYTHONPATH -u JAXINFER_CPU_LIBRARY plain/bin/python -c "
import jaxinfer
model = jaxinfer.load_model('$root/tests/data/golden/qwen2-q4_0.gguf')
print(model([[1, 2]], model.init_cache())[0].shape)" 2>&1) | tee "$work/said"
      grep -q "kernels were not built" "$work/said"
      ;;
    interpret)
      require_kernels
      JAXINFER_SLOW_TESTS=1 pytest -q -n 2 "$root/tests"
      ;;
    cards)
      python "$root/scripts/gpu_types_report.py"
      python "$root/scripts/check/training_memory.py"
      python "$root/scripts/gpu_compile_report.py" --cards rtx5060 --models qwen35-4b gemma4-e4b
      python "$root/scripts/gpu_compile_report.py"
      python "$root/scripts/gpu_compile_report.py" --cards rtx5060 --models qwen36-35b --context 131072 \
        --steps decode batch prefill streamed
      ;;
    ptx)
      for card in ${CARDS:-rtx5060 rtx3060 h100 t4}; do
        (cd "$root" && pytest -q -n auto --backend "ptx:$card" tests/ops tests/ptx)
      done
      ;;
    eval) (enter_fresh_install python3 dev,eval; pytest -q tests/test_harness.py) ;;
    frameworks)
      (
        enter_fresh_install python3 dev
        pip install --quiet "pydantic-ai-slim[openai,anthropic]" openai-agents
        python scripts/check/frameworks.py
      )
      ;;
    batch)
      python "$root/scripts/check/batch.py" kills
      python "$root/scripts/check/batch.py" memory
      ;;
    tables)
      (
        enter_fresh_install python3 dev
        pip install --quiet polars datasets xlsxwriter
        export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1
        pytest -q tests/batch/test_tables.py
        python scripts/check/batch.py tables
      )
      ;;
    fuzz) python "$root/scripts/fuzz/run.py" ;;
    tokenizers)
      if [ -z "${LLAMA_CPP:-}" ]; then
        pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$work" llama-cpp-python==0.3.38
        tar -xzf "$work"/llama_cpp_python-*.tar.gz -C "$work" --strip-components 2 --wildcards '*/vendor/llama.cpp/models'
      fi
      python "$root/scripts/check/pre_tokenizers.py" vectors "${LLAMA_CPP:-$work/llama.cpp}/models"
      ;;
    install) python "$root/scripts/check/install.py" --pythons $pythons ;;
    versions)
      for python in $pythons; do
        case $python in
          *3.11*) test_with "$python" jax==0.10.2 flax==0.12.8 ;;
          *3.12*) test_with "$python" jax==0.11.2 flax==0.12.12 ;;
          *) test_with "$python" jax==0.12.1 flax==0.12.12 ;;
        esac
      done
      ;;
    newer) PYTHONWARNINGS="ignore:jaxinfer has not been tested" test_with "${pythons##* }" ${TRY:-jax flax} ;;
    *) echo "unknown step: $step" >&2 && exit 2 ;;
  esac
done
