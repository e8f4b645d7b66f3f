#!/bin/sh
# Write the proto's Python stubs into client/ or, with --check, fail if those there differ from them.
# The generator is old on purpose, in an environment of its own: its stubs load on protobuf 4.25 and later.
set -eu
cd "$(dirname "$0")/.."
tools=${PROTO_TOOLS:-$PWD/.venv-proto}
if [ ! -x "$tools/bin/protoc-gen-mypy" ]; then
    "${PYTHON:-python3}" -m venv "$tools"
    "$tools/bin/pip" install --quiet grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<80'
fi
out=$(mktemp -d)
trap 'rm -r "$out"' EXIT
PATH="$tools/bin:$PATH" python -W ignore -m grpc_tools.protoc -I proto \
    --python_out="$out" --mypy_out=quiet:"$out" proto/gausscore/v1/*.proto
for stub in "$out"/gausscore/v1/*; do
    if [ "${1:-}" != --check ]; then
        cp "$stub" client/gausscore/v1/
    elif ! cmp -s "$stub" "client/gausscore/v1/${stub##*/}"; then
        echo "client/gausscore/v1/${stub##*/} does not match the proto; run: make proto" >&2
        exit 1
    fi
done
