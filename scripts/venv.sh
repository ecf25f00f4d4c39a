# Sourced by the other scripts: sets $root and $venv, and makes the environment if it has to.
# shellcheck shell=bash
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv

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

# Written last, so an environment that is half made, outdated or moved is made again.
stamp="$root: $(cat "$root/requirements.lock" "$root/pyproject.toml" | cksum)"
venv_is_ready() {
  [ -x "$venv/bin/python" ] && [ "$(cat "$venv/.ready" 2>/dev/null)" = "$stamp" ]
}

make_venv() {
  local python
  python=$(find_python)
  # Two first commands at once take turns. The lock lasts as long as this shell holds the file.
  exec 9>"$root/.venv.lock"
  "$python" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'
  if ! venv_is_ready; then
    echo "Making $venv. This takes a few minutes, once."
    # One that was whole, and has not moved, is only brought up to date.
    if [[ -x "$venv/bin/python" && "$(cat "$venv/.ready" 2>/dev/null)" == "$root: "* ]]; then
      rm "$venv/.ready"
    else
      "$python" -m venv --clear "$venv"
    fi
    "$venv/bin/python" -m pip install --quiet --no-deps --requirement "$root/requirements.lock"
    # The lock leaves out what only some platforms need, such as the CUDA libraries of torch.
    "$venv/bin/python" -m pip install --quiet --editable "$root"
    "$venv/bin/python" -m distrl.precompile
    echo "$stamp" >"$venv/.ready"
  fi
  exec 9>&-
}

venv_is_ready || make_venv >&2
