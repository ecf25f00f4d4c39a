# Sourced by the other scripts: sets $root and $venv, and makes the environment if it has to.
# It holds only what training needs, until a script calls add_extras.
# shellcheck shell=bash
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv
# shellcheck disable=SC2034
all_extras=(atari box2d cluster faiss minari minatar mlflow mujoco onnx pettingzoo video wandb dev)

find_python() {
  local name
  for name in ${PYTHON:+"$PYTHON"} python3 python3.11 python3.12 python3.13 python3.14 python; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  echo "error: distrl needs Python 3.11 or newer. Install it, or set PYTHON to its path." >&2
  return 2
}

# Written last, so a part that is half installed, outdated or moved is installed again.
stamp="$root: $(cat "$root/requirements.lock" "$root/pyproject.toml" | cksum)"
is_ready() {
  [ -x "$venv/bin/python" ] && [ "$(cat "$venv/.ready${1:+-$1}" 2>/dev/null)" = "$stamp" ]
}

# Two commands at once take turns. The lock lasts as long as this shell holds the file.
take_turn() {
  exec 9>"$root/.venv.lock"
  "$1" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'
}

install() {
  "$venv/bin/python" -m pip install --quiet --only-binary :all: \
    --constraint "$root/requirements.lock" --editable "$root${1:+[$1]}"
}

make_venv() {
  local python
  python=$(find_python)
  take_turn "$python"
  if ! is_ready ""; then
    echo "Making $venv. This takes a few minutes, once."
    # One that was whole, and has not moved, is only brought up to date.
    if [[ -x "$venv/bin/python" && "$(cat "$venv/.ready" 2>/dev/null)" == "$root: "* ]]; then
      rm "$venv/.ready"
    else
      "$python" -m venv --clear "$venv"
    fi
    install ""
    "$venv/bin/python" -m distrl.precompile
    echo "$stamp" >"$venv/.ready"
  fi
  exec 9>&-
}

try_extras() {
  local extra IFS=,
  install "$*" >"$venv/pip.log" 2>&1 || return
  for extra; do
    echo "$stamp" >"$venv/.ready-$extra"
  done
}

add_extras() {
  local extra lacking=()
  for extra; do
    is_ready "$extra" || lacking+=("$extra")
  done
  ((${#lacking[@]})) || return 0
  take_turn "$venv/bin/python"
  echo "Adding to $venv: ${lacking[*]}"
  if ((${#lacking[@]} == 1)) || ! try_extras "${lacking[@]}"; then
    for extra in "${lacking[@]}"; do
      try_extras "$extra" ||
        echo "The $extra extra is left out. pip says: $(grep ERROR "$venv/pip.log" | tail -n 1)"
    done
  fi
  exec 9>&-
} >&2

is_ready "" || make_venv >&2
