# Lockstep's libraries and build tools, for users without root: see docs/install.md.
# The compiler, MPI and CUDA are the site's.
name: lockstep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cmake>=3.22
  - make
  - pkg-config
  - jansson
  - libcurl
  - libedit
  - libevent
  - libhwloc
  - liblapack
  - libutf8proc
  - openssl
  - pcre2
  # The pkg-config files of libcurl and hwloc name these.
  - libxml2-devel
  - zlib
