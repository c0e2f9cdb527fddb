# shellcheck shell=bash
# Sourced by launch/demo, tests/run and .ci/run, from the repository's root.

# Installs those of the named Debian packages that are missing.
install_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "Without apt-get, these packages' equivalents must be installed already: $*" >&2
        return
    fi
    local package missing=() as_root=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y --no-install-recommends "${missing[@]}"
}

# Installs NAME==VERSION packages from PyPI into build/python, for the tests and the linters.
install_python() {
    [[ -x build/python/bin/pip ]] || python3 -m venv build/python
    build/python/bin/pip install --quiet --disable-pip-version-check --no-compile --retries 1 "$@"
}

# build TARGET [CMAKE_OPTION...] builds into $build_folder, or build/.
build() {
    install_packages build-essential ca-certificates cmake file pkg-config openmpi-bin libopenmpi-dev \
        libhwloc-dev libjansson-dev libpcre2-dev libutf8proc-dev libcurl4-openssl-dev libssl-dev \
        libedit-dev libevent-dev libopenblas0
    cmake -S . -B "${build_folder:-build}" "${@:2}"
    cmake --build "${build_folder:-build}" --parallel "$(nproc)" --target "$1"
}
