# Shared by the scripts beside this file and by .ci/run. Source it from bash.

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="${NYBBLE_VENV:-$root/.venv}"
build="$root/build/wheel"
wheels="$root/build/dist"

fail() {
  echo "Error: $*" >&2
  exit 1
}

# apt_install PACKAGE...: fails where there is no apt, or no way to become root.
apt_install() {
  local as_root=()
  command -v apt-get >/dev/null || return 1
  [[ $EUID == 0 ]] || as_root=(sudo)
  echo "Installing $*" >&2
  "${as_root[@]}" apt-get update -qq >&2 &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

# requirements KEY...: the list at that place in pyproject.toml, one to a line.
requirements() {
  "$venv/bin/python" - "$root/pyproject.toml" "$@" <<'END'
import sys
try:
    import tomllib
except ImportError:
    from pip._vendor import tomli as tomllib
with open(sys.argv[1], "rb") as file:
    value = tomllib.load(file)
for key in sys.argv[2:]:
    value = value[key]
print("\n".join(value))
END
}

# pip_install KEY...: installs that list of pyproject.toml.
pip_install() {
  "$venv/bin/python" -m pip install --quiet -r <(requirements "$@") >&2
}

make_venv() {
  local python="${PYTHON:-python3}"
  command -v "${CXX:-c++}" >/dev/null || apt_install g++ || fail "install a C++20 compiler"
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "install Python 3.10 or later, or name it in PYTHON"
  "$python" -c 'import ensurepip, pathlib, sys, sysconfig
sys.exit(not pathlib.Path(sysconfig.get_path("include"), "Python.h").exists())' 2>/dev/null ||
    apt_install python3-venv python3-dev || fail "install Python's venv module and its headers"
  [[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
  export PATH="$venv/bin:$PATH"
}

install_build_tools() {
  echo "Installing the build tools" >&2
  pip_install build-system requires
  "$venv/bin/python" -m pip install --quiet 'cmake>=3.24' ninja >&2
}

# build_and_install TESTS: builds the wheel, with the C++ tests if TESTS is ON, and installs it.
# The build folder is kept, so a second call compiles only what has changed.
build_and_install() {
  install_build_tools
  pip_install project dependencies
  echo "Building nybble; the first time takes a few minutes" >&2
  rm -rf "$wheels"
  "$venv/bin/python" -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$wheels" \
    --config-settings "build-dir=$build" --config-settings "cmake.define.NYBBLE_TESTS=$1" \
    --config-settings "cmake.define.NYBBLE_WERROR=${NYBBLE_WERROR:-OFF}" "$root" >&2
  "$venv/bin/python" -m pip install --quiet --force-reinstall --no-deps "$wheels"/*.whl >&2
}
