#!/usr/bin/env bash
# The checks that are too slow for the test suite.
#   deploy/check.sh image [BUILDAH OPTION]...   build the CPU image, run it on a read-only root, and query it (as root)
#   deploy/check.sh server [PIP REQUIREMENT]... install a wheel and a git URL outside the checkout, and run the demo
#   deploy/check.sh client PYTHON [REQUIREMENT]...   install the client alone under that Python, and use it
# The first and the last need `gausscore` and its `python` on the PATH.
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
server=""
trap '[[ -z $server ]] || { kill "$server"; wait "$server"; }; rm -rf "$work"' EXIT
cd "$work"

# Wait for the server that logs to ./log, and print its target.
await_server() {
    for _ in $(seq 600); do
        grep -q '"message": "ready"' log && break
        kill -0 "$server" || { cat log >&2; return 1; }
        sleep 0.5
    done
    sed -nE 's/.*"message": "ready", "address": "[^"]*:([0-9]+)".*/127.0.0.1:\1/p' log | grep .
}

# With variances of 1 and 1 against 2, and x = 2, the KL divergence is 2² / 2 / 2 = 1.
query() {
    "$1" - "$2" <<'PYTHON'
import sys
import gausscore
from gausscore import Gaussian

with gausscore.Client(sys.argv[1], token="check-token") as client:
    entities, relations = Gaussian([[3.0], [1.0]], [[1.0], [1.0]]), Gaussian([[0.0]], [[2.0]])
    model = client.put_model("m", entities=entities, relations=relations, similarity="kl", entity_labels=["a", "b"])
    assert abs(model.score("a", 0, "b") + 1) < 1e-6
    assert model.evaluate([[1, 0, 1]]).tail.ranks.tolist() == [1]
    loss = client.loss([[0.0, 0.0]], kind="infonce", gradient=True)
    assert abs(loss.value - 0.693147) < 1e-6 and loss.gradient.tolist() == [[-0.5, 0.5]]
print("the answers are right")
PYTHON
}

image() {
    local buildah=(buildah --root "${STORAGE:-$work/storage}" --runroot "$work/run" --storage-driver vfs)
    "${buildah[@]}" build --isolation chroot --format docker --target cpu --tag gausscore:cpu "$@" "$source"
    "${buildah[@]}" images
    local root settings user
    root=$("${buildah[@]}" mount "$("${buildah[@]}" from --pull-never gausscore:cpu)")
    describe() { "${buildah[@]}" inspect --type image --format "$1" gausscore:cpu; }
    mapfile -t settings < <(describe '{{range .Docker.Config.Env}}{{println .}}{{end}}' | grep .)
    user=$(describe '{{.Docker.Config.User}}')
    settings+=(GAUSSCORE_ADMIN_TOKEN=check-token GAUSSCORE_PORT=0 GAUSSCORE_METRICS_PORT=0)
    # buildah cannot run a container with a read-only root, so these mounts stand in for a container engine's.
    # shellcheck disable=SC2016
    local mounts='mount --bind "$0" "$0" && for each in cache models; do mount --bind "$0/$each" "$0/$each"; done
        mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && mount -o remount,bind,ro "$0" && exec "$@"'
    local inside=(unshare --mount sh -ec "$mounts" "$root" env -i "${settings[@]}" "$(command -v chroot)" --userspec "$user" "$root")
    "${inside[@]}" gausscore serve 2>log &
    server=$!
    target=$(await_server)
    query python "$target"
    "${inside[@]}" sh -c "$(describe '{{index .Docker.Config.Healthcheck.Test 3}}')"
    "${inside[@]}" sh -ec 'id; touch /tmp/file && exit 1; ls /models /cache/numba; python -c "import torch; print(torch.__version__)"'
    kill "$server" && wait "$server" && server=""
    cat log
}

server() {
    python3 -m venv environment
    environment/bin/pip wheel --quiet --no-deps "$source"
    for requirement in "$(echo gausscore-*.whl)[server]" "gausscore[server] @ git+file://localhost$source"; do
        environment/bin/pip install --quiet "$@" "$requirement"
        env -u PYTHONPATH environment/bin/gausscore demo
        environment/bin/pip uninstall --quiet --yes gausscore
    done
}

client() {
    gausscore serve --port 0 --metrics-port -1 --device cpu --admin-token check-token 2>log &
    server=$!
    unset PYTHONPATH
    "$1" -m venv environment
    environment/bin/pip install --quiet "$source" "${@:2}"
    environment/bin/pip freeze
    environment/bin/python - <<'PYTHON'
import importlib.util, time
start = time.process_time()
import gausscore
print(f"the import took {time.process_time() - start:.2f} s of CPU time")
assert not importlib.util.find_spec("torch")
PYTHON
    target=$(await_server)
    query environment/bin/python "$target"
    (environment/bin/gausscore serve 2>&1 || true) | grep -F '[server]'
}

case ${1:-} in
image | server | client) "$@" ;;
*) sed -n '2,6s/^# //p' "$source/deploy/check.sh" && exit 2 ;;
esac
