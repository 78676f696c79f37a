# Sourced by the other scripts: goes to the repository's root, and puts the build and its Python
# environment on the search paths.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Each torch has its own folders, so no object file outlives the headers it was compiled with.
torch_version=${LOWTIDE_TORCH_VERSION:-2.11.0}
suffix=${LOWTIDE_TORCH_VERSION:+-$LOWTIDE_TORCH_VERSION}
venv=${LOWTIDE_VENV:-$PWD/.venv$suffix}
export LOWTIDE_BUILD=${LOWTIDE_BUILD:-$PWD/build$suffix}
export PATH=$LOWTIDE_BUILD:$venv/bin:$PATH
export PYTHONPATH=$LOWTIDE_BUILD/python${PYTHONPATH:+:$PYTHONPATH}
# uv installs no bytecode, and without that each import of torch takes five seconds longer.
unset PYTHONDONTWRITEBYTECODE

# One compiler for each core, as far as memory allows: LibTorch's headers take up to 2 GiB in each.
jobs=$(awk -v cores="$(env -u OMP_NUM_THREADS nproc)" \
  '/^MemAvailable/ { n = int($2 / 2^21); print (n < 1 ? 1 : n < cores ? n : cores) }' /proc/meminfo)

# Installs those of the named Debian packages that are missing.
apt_install() {
  local package missing=() sudo=()
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "This script needs Debian or Ubuntu. For other systems, see docs/install.md." >&2
    return 1
  fi
  echo "Installing ${missing[*]}"
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}"
}
